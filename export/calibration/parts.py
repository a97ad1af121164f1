"""Quantizes and writes one part of a model: a layer, the head with its tables, or the draft layer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from export.calibration.experts import RoutedExperts
from export.calibration.stages import StageCalibration, probed, sound, sound_calibration, stages, undo_if_worse
from export.definition import Definition
from export.layers import Head, linear
from export.pipeline.layout import Formats, slabs, within
from export.pipeline.writer import WeightWriter
from export.step import Step
from quantize.anchors import Anchors, likelihoods
from quantize.formats import QuantizedMatrix
from quantize.groups import ScaleGroup
from quantize.layer import SAMPLE_ROWS, Result, relative_error, round_layer
from quantize.moments import Moments
from quantize.products import FastLinears
from quantize.rounding import round_to_nearest, sample_rows
from quantize.tables import calibrate_table, search_grids
from quantize.ternary import ternary_results
from quantize.trials import PlainRounding, token_errors
from runtime.bundle.vision import TOWER
from runtime.bundle.weights import ANCHORS, EMBEDDING, OUTPUT, PLACES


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
    """Calibrates each part on what the layers before it make of the calibration text."""

    streams: Tensor
    """(2, windows, length, hidden): the next layer's input in the quantized model, and in the float one."""
    coupling: Callable[[str], Tensor | None]
    """Of a matrix's rows, if it was measured."""

    def quantize(self, part: str, module: nn.Module, formats: Formats) -> Iterator[Result]:
        if part.startswith(TOWER):  # no text reaches it
            yield from super().quantize(part, module, formats)
            return
        if part == "draft":
            yield from self._quantize_draft(module, formats)
            return
        for name, stage in stages(module).items():
            prefix, original = f"{name}." if name else "", partial(self._original, part, name)
            own = within(name, formats) if name else formats
            couplings = {key: found for key in own if (found := self.coupling(f"{part}.{prefix}{key}")) is not None}
            for result in StageCalibration(part, stage, own, couplings, original, *self.streams).quantize():
                yield replace(result, name=prefix + result.name)
        self.layer_errors[part] = torch.cat(list(map(token_errors, *self.streams, strict=True))).mean().item()

    def write_tables(self, head: Head) -> None:
        moments = Moments(self.definition.hidden, self.device)
        for x in self.streams[0]:
            moments.add(head.norm(x.to(self.device)))
        table = linear(self.read_table(OUTPUT, sample_rows(self.definition.table_rows, SAMPLE_ROWS)))

        def probe() -> Tensor:
            return torch.cat([table(norm(self.streams[0, 0].to(self.device))) for norm in head.norms])

        declared = [ScaleGroup((table,), head.folds())] if head.folds() else []
        folds = head.folds() if sound("head", declared, head.state_dict().values(), probe) else ()
        scales, quantize = calibrate_table(table.weight, moments, folds, self.formats[OUTPUT])
        self.write_table(OUTPUT, quantize, scales, moments)
        if not self.definition.tied:
            self.write_table(EMBEDDING, partial(search_grids, form=self.formats[EMBEDDING]))

    def _original(self, part: str, stage: str = "") -> nn.Module:
        return self.definition.load(part, self.device).get_submodule(stage)

    def _quantize_draft(self, draft: nn.Module, formats: Formats) -> Iterator[Result]:
        """It only guesses, so it is not corrected, and its experts are rounded."""
        head, experts = self.definition.load("head", self.device), RoutedExperts(draft)

        def run(x: Tensor, tokens: Tensor) -> Tensor:
            hidden, following = head.unscaled(x[:-1].to(self.device)), self.definition.embed(tokens[1:])
            with FastLinears():
                return draft(hidden, following.to(self.device), Step.start(len(hidden), self.device))

        def probe() -> Tensor:
            return torch.cat(list(map(run, probed(self.streams[0]), probed(self.tokens), strict=True)))

        calibration = sound_calibration("draft", draft, probe)
        with experts.muted():
            plain = PlainRounding(draft, formats, probe, probe())
        with experts.muted(), calibration.observing():
            for x, tokens in zip(self.streams[0], self.tokens, strict=True):
                run(x, tokens)
        yield from calibration.quantize(formats)
        yield from undo_if_worse("draft", plain, partial(self._original, "draft"))
        yield from experts.round(formats)
