"""Quantizes the linear layers of one module, with or without calibration."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from quantize.coupling import quantize_in_groups
from quantize.feedback import ErrorFeedback
from quantize.formats import Format, QuantizedMatrix, fine_format
from quantize.groups import ScaleGroup
from quantize.moments import Moments
from quantize.rounding import round_to_nearest, sample_rows
from quantize.scales import scale_group, search_scales

SAMPLE_ROWS = 256
"""Searches and error figures look at about this many rows of a matrix."""
SINK_TOKENS = 50
"""Where attention reads it, a window's first token counts as this many."""


@dataclass(frozen=True)
class Result:
    name: str
    matrix: QuantizedMatrix
    error: float
    """The root mean square error over that of the signal: of the outputs with calibration, else of the weights."""
    first_row: int = 0
    """Where the matrix starts, if it is one of a stack."""


def quantized_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    """The linear layers that are stored in blocks, by the `state_dict` key of their weight."""
    return {
        f"{name}.weight": module
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and getattr(module, "storage", "blocks") == "blocks"
    }


def declared_groups(layer: nn.Module) -> list[ScaleGroup]:
    """Where the layer's modules say that a scale on the input of a quantized matrix can be hidden."""
    linears = set(quantized_linears(layer).values())
    groups = (group for module in layer.modules() for group in getattr(module, "scale_groups", list)())
    return [group for group in groups if not linears.isdisjoint(group.readers)]


def relative_error(weight: Tensor, matrix: QuantizedMatrix, moments: Moments | None = None) -> float:
    rows = sample_rows(len(weight), SAMPLE_ROWS)
    energy = moments.energy if moments else torch.square
    signal = energy(weight[rows]).sum()
    return (energy(weight[rows] - matrix.dequantize(rows)).sum() / signal).abs().sqrt().item() if signal > 0 else 0.0


def round_layer(layer: nn.Module, formats: Mapping[str, Format]) -> Iterator[Result]:
    """Rounds each matrix to the nearest points. The layer is left as it is."""
    for name, linear in quantized_linears(layer).items():
        matrix = _refined(round_to_nearest(linear.weight, formats[name]), linear.weight)
        yield Result(name, matrix, relative_error(linear.weight, matrix))


def _refined(matrix: QuantizedMatrix, weight: Tensor) -> QuantizedMatrix:
    """With the fine rows of its format, if that has any."""
    if not (rows := list(matrix.format.fine_rows)):
        return matrix
    return replace(matrix, fine=round_to_nearest(weight[rows], fine_format(matrix.columns)))


class LayerCalibration:
    """Watches a float layer at work, and then quantizes it in place."""

    def __init__(self, layer: nn.Module, groups: Sequence[ScaleGroup] | None = None) -> None:
        """AWQ scales `groups`, which by default are all that the layer declares."""
        self.linears = quantized_linears(layer)
        self.groups = declared_groups(layer) if groups is None else groups
        # The readers of a group share their moments, which are kept under the first one.
        self.leaders = {linear: linear for linear in self.linears.values()}
        self.leaders |= {reader: group.readers[0] for group in self.groups for reader in group.readers}
        self.moments = {
            leader: Moments(leader.in_features, leader.weight.device) for leader in dict.fromkeys(self.leaders.values())
        }
        sinks = (reader for module in layer.modules() for reader in getattr(module, "sink_readers", tuple)())
        self.couplings: Mapping[str, Tensor] = {}
        """For the matrices whose sensitivity was measured, the summary of a `Coupling`."""
        self.sinks = {self.leaders[reader] for reader in sinks if reader in self.leaders}

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Counts the inputs of the linear layers in every call of the layer meanwhile."""

        def count(leader: nn.Linear, arguments: tuple[Tensor, ...]) -> None:
            x = arguments[0].flatten(0, -2)
            self.moments[leader].add(torch.cat([x[:1] * SINK_TOKENS**0.5, x[1:]]) if leader in self.sinks else x)

        with ExitStack() as hooks:
            for leader in self.moments:
                hooks.enter_context(leader.register_forward_pre_hook(count))
            yield

    def quantize(self, formats: Mapping[str, Format], but: nn.Linear | None = None) -> Iterator[Result]:
        """Folds AWQ's scales into the layer, and replaces each matrix by its quantized values.

        The matrix `but` is left for a second call.
        """
        by_linear = {linear: formats[name] for name, linear in self.linears.items()}
        for group in self.groups:
            self._rescale(group, by_linear)
        moments = {linear: self.moments[self.leaders[linear]] for linear in by_linear}
        self.moments.clear()  # each is freed with its last reader, and the widest, which needs most room, comes last
        for name, linear in sorted(self.linears.items(), key=lambda item: item[1].in_features):
            if linear is but:
                self.moments[self.leaders[linear]] = moments[linear]
                continue
            matrix = self._with_feedback(name, moments[linear], formats[name])
            error = relative_error(linear.weight, matrix, moments.pop(linear))
            linear.weight.copy_(matrix.dequantize())
            yield Result(name, matrix, error)
        self.groups, self.linears = (), {name: linear for name, linear in self.linears.items() if linear is but}

    def _with_feedback(self, name: str, moments: Moments, form: Format) -> QuantizedMatrix:
        weight, quantize = self.linears[name].weight, ErrorFeedback(moments, form).quantize
        if name in self.couplings and form.bits < 8:  # fine rows come last, as they take up errors and add none
            return _refined(*quantize_in_groups(weight, self.couplings[name], quantize, form.fine_rows))
        return _refined(quantize(weight), weight)

    def _rescale(self, group: ScaleGroup, formats: Mapping[nn.Linear, Format]) -> None:
        moments = self.moments[self.leaders[group.readers[0]]]
        channels = None if group.channels is None else group.channels.to(moments.second.device)
        readers = [reader for reader in group.readers if reader in formats]
        rows = sample_rows(sum(reader.out_features for reader in readers), SAMPLE_ROWS)
        scales = search_scales([(reader.weight[rows], formats[reader]) for reader in readers], moments, channels)
        moments.rescale(scale_group(group, scales))
