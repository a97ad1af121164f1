"""Quantizes and writes one part of a model: a layer, the head with its tables, or the draft layer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from export.definition import Definition
from export.layers import Head
from export.pipeline.experts import RoutedExperts
from export.pipeline.layerwise import run_layer
from export.pipeline.layout import EMBEDDING, OUTPUT, Formats, slabs, within
from export.pipeline.writer import WeightWriter
from export.step import Step
from quantize.formats import QuantizedMatrix
from quantize.layer import SAMPLE_ROWS, LayerCalibration, Result, relative_error, round_layer
from quantize.moments import Moments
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
    """Carries the calibration text through the float model and the quantized one, side by side."""

    tokens: Tensor
    """(windows, length)."""
    streams: Tensor
    """(2, windows, length, hidden): the next layer's input in the quantized model, and in the float model."""

    def quantize(self, part: str, module: nn.Module, formats: Formats) -> Iterable[Result]:
        calibration, experts = LayerCalibration(module), RoutedExperts(module)
        if part == "draft":
            with experts.muted():
                self._observe_draft(module, calibration)
            yield from chain(calibration.quantize(formats), experts.round(formats))
            return
        forward = partial(run_layer, module)
        with experts.muted() as expected:
            for x, reference in zip(*self.streams, strict=True):
                reference.copy_(calibration.observe(forward, x, reference))
                del expected[-1:]  # `observe` runs the float model first, and only its traffic is of use
        yield from calibration.quantize(formats)
        with experts.muted() as seen:
            for x in self.streams[0]:
                x.copy_(forward(x))
        yield from experts.calibrate(formats, seen, expected, self.streams)
        errors = [(x - y).norm(dim=1) / y.norm(dim=1).clamp(min=1e-30) for x, y in zip(*self.streams, strict=True)]
        self.layer_errors[part] = torch.cat(errors).mean().item()

    def write_tables(self, head: Head) -> None:
        moments = Moments(self.definition.hidden, self.device)
        for x, reference in zip(*self.streams, strict=True):
            moments.add(head.norm(x.to(self.device)), head.norm(reference.to(self.device)))
        sample = self.read_table(OUTPUT, sample_rows(self.definition.table_rows, SAMPLE_ROWS))
        scales, feedback = calibrate_table(sample, moments, head.folds(), self.formats[OUTPUT])
        self.write_table(OUTPUT, feedback.quantize, scales, moments)
        if not self.definition.tied:
            self.write_table(EMBEDDING, partial(search_grids, form=self.formats[EMBEDDING]))

    def _observe_draft(self, draft: nn.Module, calibration: LayerCalibration) -> None:
        head = self.definition.load("head", self.device)

        def forward(x: Tensor, following: Tensor) -> Tensor:
            return draft(head.unscaled(x[:-1].to(self.device)), following, Step.start(len(following), self.device))

        for tokens, x, reference in zip(self.tokens, *self.streams, strict=True):
            following = self.definition.embed(tokens[1:]).to(self.device)
            calibration.observe(partial(forward, following=following), x, reference)
