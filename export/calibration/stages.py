"""Calibrates a layer one residual stage at a time, on two streams: the float model's and the quantized one's."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from export.calibration.experts import RoutedExperts
from export.calibration.layerwise import run_layer
from export.layers import Block, NormedResidual, Residual
from export.pipeline.layout import Formats
from quantize.correction import Correction
from quantize.groups import ScaleGroup
from quantize.layer import LayerCalibration, Result, declared_groups, quantized_linears
from quantize.products import linear
from quantize.trials import PlainRounding, Probe, sound_groups

log = logging.getLogger(__name__)

PROBED_WINDOWS = 2


def stages(layer: nn.Module) -> dict[str, nn.Module]:
    """By their names in the layer. A layer of any other structure is one stage, without a name."""
    children = dict(layer.named_children())
    return children if type(layer) is Block and all(map(_is_residual, children.values())) else {"": layer}


def _is_residual(stage: nn.Module) -> bool:
    return type(stage) in (Residual, NormedResidual)


@dataclass
class StageCalibration:
    name: str
    module: nn.Module
    formats: Formats
    couplings: Mapping[str, Tensor]
    original: Callable[[], nn.Module]
    """Loads the module again."""
    stream: Tensor
    """(windows, length, hidden): the input in the quantized model, and afterwards the output."""
    reference: Tensor
    """The same in the float model."""

    def quantize(self) -> Iterator[Result]:
        """A later result for a matrix replaces an earlier one. Routed experts come last, and are muted until then."""
        experts, writer = RoutedExperts(self.module), self._writer()
        calibration = sound_calibration(self.name, self.module, self._probe)
        calibration.couplings = self.couplings
        with experts.muted() as expected, calibration.observing():
            self._advance(self.reference)
        with experts.muted():
            plain = PlainRounding(self.module, self.formats, self._probe, probed(self.reference).flatten(0, 1))

        yield from calibration.quantize(self.formats, but=writer)
        outputs = None if writer is None else (yield from self._correct(writer, calibration))
        undone = yield from undo_if_worse(self.name, plain, self.original)
        with experts.muted() as seen:
            if outputs is None or undone:
                self._advance(self.stream)
            else:
                self.stream.copy_(outputs)
        yield from experts.calibrate(self.formats, seen, expected, self.stream, self.reference)

    def _correct(self, writer: nn.Linear, calibration: LayerCalibration) -> Generator[Result, None, Tensor]:
        """Corrects and quantizes the last matrix. Returns the stage's outputs, which then need no further run."""
        correction, outputs, inputs = Correction(writer.weight), torch.empty_like(self.stream), list[Tensor]()
        with writer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            for window, expected in enumerate(self.reference):
                outputs[window] = found = run_layer(self.module, self.stream[window])
                correction.add(inputs[-1], found, expected.to(found.device))
                inputs[-1] = inputs[-1].bfloat16().cpu()  # enough for a small change of the weights
        before = writer.weight.clone()
        writer.weight += correction.solve()
        del correction
        yield from calibration.quantize(self.formats)
        change = torch.sub(writer.weight, before, out=before)
        for output, x in zip(outputs, inputs, strict=True):
            output += linear(x.to(change), change).cpu()
        return outputs

    def _writer(self) -> nn.Linear | None:
        """The quantized matrix whose output the stage adds to the stream as it is, if there is one."""
        if not _is_residual(self.module) or RoutedExperts(self.module).mixtures:
            return None
        calls: list[tuple[nn.Module, Tensor]] = []
        linears = quantized_linears(self.module).values()
        with ExitStack() as hooks:
            for each in (*linears, self.module.get_submodule("branch")):
                hooks.enter_context(each.register_forward_hook(lambda module, _, y: calls.append((module, y))))
            run_layer(self.module, self.stream[0, :2])
        *others, (_, added) = calls
        writers = (each for each in linears if [y is added for module, y in others if module is each] == [True])
        return next(writers, None)

    def _advance(self, stream: Tensor) -> None:
        for window in range(len(stream)):
            stream[window] = run_layer(self.module, stream[window])

    def _probe(self) -> Tensor:
        return torch.cat([run_layer(self.module, x) for x in probed(self.stream)]).cpu()


def probed(windows: Tensor) -> Tensor:
    """The windows on which calibration checks itself."""
    return windows[:: math.ceil(len(windows) / PROBED_WINDOWS)]


def sound_calibration(name: str, module: nn.Module, probe: Probe) -> LayerCalibration:
    experts = RoutedExperts(module)
    stored = [*module.state_dict().values(), *experts.column_scales]
    with experts.sketched():
        return LayerCalibration(module, sound(name, declared_groups(module), stored, probe))


def undo_if_worse(name: str, plain: PlainRounding, original: Callable[[], nn.Module]) -> Generator[Result, None, bool]:
    """Returns whether it did."""
    experts = RoutedExperts(plain.layer)
    with experts.muted():
        if not plain.is_better():
            return False
    log.info(f"{name} keeps plain rounding, which calibration did not beat")
    for scales in experts.column_scales:
        scales.fill_(1)
    yield from plain.take_over(original())
    return True


def sound(name: str, declared: Sequence[ScaleGroup], stored: Iterable[Tensor], probe: Probe) -> list[ScaleGroup]:
    groups = sound_groups(declared, stored, probe)
    if dropped := len(declared) - len(groups):
        log.warning(f"{name} is calibrated without {dropped} of its scale groups, whose folds would change its output")
    return groups
