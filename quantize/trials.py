"""Calibration's checks on itself: that folds change no output, and that it does no worse than plain rounding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from quantize.errors import QuantizationError
from quantize.formats import Format
from quantize.groups import ScaleGroup
from quantize.layer import Result, quantized_linears, round_layer
from quantize.scales import scale_group

Probe = Callable[[], Tensor]
"""Runs a layer as it now is on some fixed input, and gives (tokens, channels)."""

TRIAL_SCALES = (1 / 16, 1 / 4, 4.0, 16.0)
"""They span AWQ's range. As powers of four, they and their roots change no bit of a mantissa, and can be undone."""
FOLD_TOLERANCE = 1e-4


def token_errors(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row."""
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)


def sound_groups(groups: Sequence[ScaleGroup], stored: Iterable[Tensor], probe: Probe) -> list[ScaleGroup]:
    """The groups whose scales leave the output as it is, and go only into tensors that are `stored`."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in stored}
    if not (groups := [group for group in groups if _fits(group, storages)]):
        return []
    if not (expected := probe()).isfinite().all():
        raise QuantizationError("its output is not finite on the calibration text")
    if _keep_output(groups, probe, expected):
        return groups
    return [group for group in groups if _keep_output([group], probe, expected)]


def _fits(group: ScaleGroup, storages: set[int]) -> bool:
    columns = group.readers[0].in_features
    channels = torch.arange(columns) if group.channels is None else group.channels
    return (
        {len(fold.tensor) for fold in group.folds} == {int(channels.max()) + 1}
        and {reader.in_features for reader in group.readers} == {len(channels)}
        and all(fold.tensor.untyped_storage().data_ptr() in storages for fold in group.folds)
        and all(getattr(reader, "storage", None) != "ternary" for reader in group.readers)
    )


def _keep_output(groups: Sequence[ScaleGroup], probe: Probe, expected: Tensor) -> bool:
    generator, tried = torch.Generator().manual_seed(0), []
    for group in groups:
        channels = group.folds[0].tensor
        picks = torch.randint(len(TRIAL_SCALES), (len(channels),), generator=generator)
        tried.append(torch.tensor(TRIAL_SCALES)[picks].to(channels.device))
        scale_group(group, tried[-1])
    found = probe()
    for group, scales in zip(groups, tried, strict=True):
        scale_group(group, 1 / scales)
    return bool(token_errors(found, expected).max() <= FOLD_TOLERANCE)


class PlainRounding:
    """Measures what rounding would make of a float layer, before that is calibrated in place."""

    def __init__(self, layer: nn.Module, formats: Mapping[str, Format], probe: Probe, expected: Tensor) -> None:
        self.layer, self.formats, self.probe = layer, formats, probe
        self.expected, self.weights = expected, {name: each.weight for name, each in quantized_linears(layer).items()}
        floats = {name: weight.data for name, weight in self.weights.items()}
        for result in round_layer(layer, formats):
            self.weights[result.name].data = result.matrix.dequantize().contiguous()
        self.error = self._error()
        for name, weight in self.weights.items():
            weight.data = floats[name]

    def is_better(self) -> bool:
        """Than the layer as it now is."""
        return not self._error() <= self.error

    def take_over(self, original: nn.Module) -> Iterator[Result]:
        """Makes the layer the rounded `original`, which undoes the folds too."""
        self.layer.load_state_dict(original.state_dict())
        for result in round_layer(self.layer, self.formats):
            self.weights[result.name].copy_(result.matrix.dequantize())
            yield result

    def _error(self) -> float:
        return token_errors(self.probe(), self.expected).mean().item()
