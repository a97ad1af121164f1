"""Quantizes and writes one part of a model: a layer, the head with its tables, or the draft layer."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain

import torch
from torch import Tensor, nn

from export.calibration.experts import RoutedExperts
from export.calibration.layerwise import run_layer
from export.definition import Definition
from export.layers import Head, linear
from export.pipeline.layout import Formats, slabs, within
from export.pipeline.writer import WeightWriter
from export.step import Step
from quantize.anchors import Anchors, likelihoods
from quantize.formats import QuantizedMatrix
from quantize.groups import ScaleGroup
from quantize.layer import SAMPLE_ROWS, LayerCalibration, Result, declared_groups, relative_error, round_layer
from quantize.moments import Moments
from quantize.products import FastLinears
from quantize.rounding import round_to_nearest, sample_rows
from quantize.tables import calibrate_table, search_grids
from quantize.ternary import ternary_results
from quantize.trials import PlainRounding, Probe, sound_groups, token_errors
from runtime.bundle.weights import ANCHORS, EMBEDDING, OUTPUT, PLACES

log = logging.getLogger(__name__)

PROBED_WINDOWS = 2


@dataclass
class PlainParts:
    """Rounds to the nearest points, or copies what has no format."""

    definition: Definition
    writer: WeightWriter
    formats: Formats
    device: torch.device
    tokens: Tensor
    """The calibration text, (windows, length), which may be empty."""
    matrix_errors: dict[str, float] = field(default_factory=dict)
    layer_errors: dict[str, float] = field(default_factory=dict)

    def write(self, part: str) -> None:
        module = self.definition.load(part, self.device)
        if part == "head":
            self.write_tables(module)
        elif self.formats:
            errors: dict[str, dict[int, float]] = {}  # a later result for the same rows replaces an earlier one
            for result in chain(self.quantize(part, module, within(part, self.formats)), ternary_results(module)):
                self.writer.write(f"{part}.{result.name}", result.matrix, result.first_row)
                errors.setdefault(f"{part}.{result.name}", {})[result.first_row] = result.error
            self.matrix_errors |= {name: sum(each.values()) / len(each) for name, each in errors.items()}
        else:
            for key, rows, first_row in RoutedExperts(module).float_rows():
                self.writer.write(f"{part}.{key}", rows, first_row)
        for key, tensor in module.state_dict().items():  # last, because AWQ's scales go into these
            if f"{part}.{key}" not in self.formats and not tensor.is_meta:
                self.writer.write(f"{part}.{key}", tensor)

    def quantize(self, part: str, module: nn.Module, formats: Formats) -> Iterable[Result]:
        return chain(round_layer(module, formats), RoutedExperts(module).round(formats))

    def write_tables(self, head: Head) -> None:
        for name in [OUTPUT] if self.definition.tied else [OUTPUT, EMBEDDING]:
            self.write_table(name, partial(round_to_nearest, form=self.formats[name]) if self.formats else None)

    def read_table(self, name: str, rows: slice | Tensor) -> Tensor:
        source = self.definition.output_name if name == OUTPUT else self.definition.embedding_name
        return self.definition.checkpoint.rows(source, rows).to(self.device)

    def write_table(
        self,
        name: str,
        quantize: Callable[[Tensor], QuantizedMatrix] | None,
        scales: Tensor | None = None,
        moments: Moments | None = None,
    ) -> None:
        """Streams a table through `quantize`, with its columns multiplied by `scales`."""

        def read(rows: slice | Tensor) -> Tensor:
            slab = self.read_table(name, rows)
            return slab if scales is None else slab.mul_(scales)

        anchors, errors = None, []
        if name == OUTPUT and ANCHORS in self.writer.layout.matrices:
            anchors = Anchors.choose(read, likelihoods(self.definition.table_rows, self.tokens))
            self.writer.write(ANCHORS, anchors.matrix)
        for rows in slabs(self.definition):
            slab = read(rows)
            if quantize is None:
                self.writer.write(name, slab, rows.start)
                continue
            if anchors:
                self.writer.write(PLACES, anchors.subtract(slab, rows), rows.start)
            self.writer.write(name, matrix := quantize(slab), rows.start)
            errors.append(relative_error(slab, matrix, moments))
        if errors:
            self.matrix_errors[name] = sum(errors) / len(errors)


@dataclass(kw_only=True)
class CalibratedParts(PlainParts):
    """Calibrates each part on what the quantized layers before it make of the calibration text."""

    stream: Tensor
    """(windows, length, hidden): the next layer's input."""

    def quantize(self, part: str, module: nn.Module, formats: Formats) -> Iterable[Result]:
        experts, windows = RoutedExperts(module), range(len(self.stream))
        run = partial(self._run_draft if part == "draft" else self._run_layer, module)

        def probe() -> Tensor:
            return torch.cat([run(window) for window in self._probed])

        stored = [*module.state_dict().values(), *experts.column_scales]
        with experts.sketched():
            groups = _sound(part, declared_groups(module), stored, probe)
        with experts.muted():
            plain = PlainRounding(module, formats, probe)
        calibration = LayerCalibration(module, groups)
        reference = torch.empty_like(self.stream[:, 1:] if part == "draft" else self.stream)
        with experts.muted() as expected, calibration.observing():
            for window in windows:
                reference[window] = run(window)
        yield from calibration.quantize(formats)
        yield from self._undo_if_worse(part, plain, experts)
        if part == "draft":
            yield from experts.round(formats)
            return
        with experts.muted() as seen:
            for window in windows:
                self.stream[window] = run(window)
        yield from experts.calibrate(formats, seen, expected, self.stream, reference)
        self.layer_errors[part] = torch.cat(list(map(token_errors, self.stream, reference))).mean().item()

    def write_tables(self, head: Head) -> None:
        moments = Moments(self.definition.hidden, self.device)
        for x in self.stream:
            moments.add(head.norm(x.to(self.device)))
        table = linear(self.read_table(OUTPUT, sample_rows(self.definition.table_rows, SAMPLE_ROWS)))

        def probe() -> Tensor:
            return torch.cat([table(norm(self.stream[0].to(self.device))) for norm in head.norms])

        declared = [ScaleGroup((table,), head.folds())] if head.folds() else []
        folds = head.folds() if _sound("head", declared, head.state_dict().values(), probe) else ()
        scales, quantize = calibrate_table(table.weight, moments, folds, self.formats[OUTPUT])
        self.write_table(OUTPUT, quantize, scales, moments)
        if not self.definition.tied:
            self.write_table(EMBEDDING, partial(search_grids, form=self.formats[EMBEDDING]))

    @property
    def _probed(self) -> Sequence[int]:
        return range(0, len(self.stream), math.ceil(len(self.stream) / PROBED_WINDOWS))

    def _undo_if_worse(self, part: str, plain: PlainRounding, experts: RoutedExperts) -> Iterator[Result]:
        with experts.muted():
            if not plain.is_better():
                return
        log.info(f"{part} keeps plain rounding, which calibration did not beat")
        for scales in experts.column_scales:
            scales.fill_(1)
        yield from plain.take_over(self.definition.load(part, self.device))

    def _run_layer(self, layer: nn.Module, window: int) -> Tensor:
        return run_layer(layer, self.stream[window])

    def _run_draft(self, draft: nn.Module, window: int) -> Tensor:
        hidden = self._head.unscaled(self.stream[window, :-1].to(self.device))
        following = self.definition.embed(self.tokens[window, 1:]).to(self.device)
        with FastLinears():
            return draft(hidden, following, Step.start(len(hidden), self.device))

    @cached_property
    def _head(self) -> Head:
        return self.definition.load("head", self.device)


def _sound(part: str, declared: Sequence[ScaleGroup], stored: Iterable[Tensor], probe: Probe) -> list[ScaleGroup]:
    groups = sound_groups(declared, stored, probe)
    if dropped := len(declared) - len(groups):
        log.warning(f"{part} is calibrated without {dropped} of its scale groups, whose folds would change its output")
    return groups
