"""Quantizes and writes one part of a model: a layer, the head with its tables, or the draft layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from export.calibration.experts import RoutedExperts
from export.calibration.layerwise import run_layer
from export.definition import Definition
from export.layers import Head
from export.pipeline.layout import EMBEDDING, OUTPUT, Formats, slabs, within
from export.pipeline.writer import WeightWriter
from export.step import Step
from quantize.formats import QuantizedMatrix
from quantize.layer import SAMPLE_ROWS, LayerCalibration, Result, relative_error, round_layer
from quantize.moments import Moments
from quantize.products import FastLinears
from quantize.rounding import round_to_nearest, sample_rows
from quantize.tables import calibrate_table, search_grids
from quantize.ternary import ternary_results


@dataclass
class PlainParts:
    """Rounds to the nearest points, or copies what has no format."""

    definition: Definition
    writer: WeightWriter
    formats: Formats
    device: torch.device
    matrix_errors: dict[str, float] = field(default_factory=dict)
    layer_errors: dict[str, float] = field(default_factory=dict)

    def write(self, part: str) -> None:
        module = self.definition.load(part, self.device)
        if part == "head":
            self.write_tables(module)
        elif self.formats:
            errors: dict[str, list[float]] = {}
            for result in chain(self.quantize(part, module, within(part, self.formats)), ternary_results(module)):
                self.writer.write(f"{part}.{result.name}", result.matrix, result.first_row)
                errors.setdefault(f"{part}.{result.name}", []).append(result.error)
            self.matrix_errors |= {name: sum(each) / len(each) for name, each in errors.items()}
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

    def read_table(self, name: str, rows: slice) -> Tensor:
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
        errors = []
        for rows in slabs(self.definition):
            slab = self.read_table(name, rows)
            if quantize is None:
                self.writer.write(name, slab, rows.start)
                continue
            matrix = quantize(slab if scales is None else slab.mul_(scales))
            self.writer.write(name, matrix, rows.start)
            errors.append(relative_error(slab, matrix, moments))
        if errors:
            self.matrix_errors[name] = sum(errors) / len(errors)


@dataclass(kw_only=True)
class CalibratedParts(PlainParts):
    """Calibrates each part on what the quantized layers before it make of the calibration text."""

    tokens: Tensor
    """(windows, length)."""
    stream: Tensor
    """(windows, length, hidden): the next layer's input."""

    def quantize(self, part: str, module: nn.Module, formats: Formats) -> Iterable[Result]:
        calibration, experts = LayerCalibration(module), RoutedExperts(module)
        if part == "draft":
            with experts.muted(), calibration.observing():
                self._run_draft(module)
            yield from chain(calibration.quantize(formats), experts.round(formats))
            return
        reference = torch.empty_like(self.stream)
        with experts.muted() as expected, calibration.observing():
            self._run_layer(module, reference)
        yield from calibration.quantize(formats)
        with experts.muted() as seen:
            self._run_layer(module, self.stream)
        yield from experts.calibrate(formats, seen, expected, self.stream, reference)
        sizes = reference.norm(dim=2).clamp(min=1e-30)
        self.layer_errors[part] = (reference.sub_(self.stream).norm(dim=2) / sizes).mean().item()

    def write_tables(self, head: Head) -> None:
        moments = Moments(self.definition.hidden, self.device)
        for x in self.stream:
            moments.add(head.norm(x.to(self.device)))
        sample = self.read_table(OUTPUT, sample_rows(self.definition.table_rows, SAMPLE_ROWS))
        scales, feedback = calibrate_table(sample, moments, head.folds(), self.formats[OUTPUT])
        self.write_table(OUTPUT, feedback.quantize, scales, moments)
        if not self.definition.tied:
            self.write_table(EMBEDDING, partial(search_grids, form=self.formats[EMBEDDING]))

    def _run_layer(self, layer: nn.Module, outputs: Tensor) -> None:
        for x, output in zip(self.stream, outputs, strict=True):
            output.copy_(run_layer(layer, x))

    def _run_draft(self, draft: nn.Module) -> None:
        head = self.definition.load("head", self.device)
        for tokens, x in zip(self.tokens, self.stream, strict=True):
            hidden, following = head.unscaled(x[:-1].to(self.device)), self.definition.embed(tokens[1:])
            with FastLinears():
                draft(hidden, following.to(self.device), Step.start(len(hidden), self.device))
