"""Chooses each matrix's format: the same for all, or by measured sensitivity within a size."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from export.calibration.experts import RoutedExperts
from export.calibration.layerwise import FloatModel, run_layer
from export.graphs import write_decoder, write_programs
from export.pipeline.layout import Formats, Layout, Shapes, slabs, within
from export.pipeline.progress import progress
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from export.pipeline.workspace import Workspace
from quantize.anchors import Anchors, anchor_count, likelihoods
from quantize.budget import allocate, choices
from quantize.coupling import sketching
from quantize.errors import QuantizationError
from quantize.formats import Format
from quantize.layer import quantized_linears
from quantize.sensitivity import Costs, Sensitivity, layer_costs, lookup_costs
from runtime.bundle.weights import EMBEDDING, OUTPUT
from runtime.errors import DeltaportError
from runtime.units import size

TRIALS = 8


class Planner:
    def __init__(self, source: Source, shapes: Shapes, settings: Settings, device: torch.device) -> None:
        """Refuses at once a size that the weights alone would pass."""
        self.source, self.shapes, self.settings = source, shapes, settings
        self.model = FloatModel(source.definition, device)
        self.choices = {name: choices(columns) for name, (_, columns) in shapes.matrices.items()}
        self.choices |= {name: [form] for name, form in shapes.fixed.items()}
        sizes = {
            name: {form: form.nbytes(*shapes.matrices[name]) for form in forms} for name, forms in self.choices.items()
        }
        self.uniform = (
            {} if settings.quant == "none" else dict.fromkeys(shapes.matrices, settings.block_format) | shapes.fixed
        )
        self.smallest = {name: min(own, key=own.__getitem__) for name, own in sizes.items()}
        self.nbytes = Layout.of(shapes, self.uniform).nbytes
        """About what the bundle will take."""
        if settings.max_size is not None:
            self._require(Layout.of(shapes, self.smallest).nbytes, "its weights alone take")
            largest = {name: max(own, key=own.__getitem__) for name, own in sizes.items()}
            self.nbytes = min(settings.max_size, Layout.of(shapes, largest).nbytes)

    def formats(self, tokens: Tensor, workspace: Workspace) -> dict[str, Format]:
        """`tokens` is the calibration text, (windows, length)."""
        if not (windows := self.settings.priced_windows(len(tokens))):
            return self.uniform
        overhead = self._overhead(self.smallest, workspace)
        self._require(overhead + self._payload(self.smallest), "it takes")
        limit = self.settings.max_size or self._overhead(self.uniform, workspace) + self._payload(self.uniform)
        try:
            costs = self._costs(tokens[:: len(tokens) // windows][:windows], workspace)
        except QuantizationError as error:
            raise DeltaportError(f"cannot measure the model's sensitivity: {error}") from None
        sizes = {name: {form: form.nbytes(*self.shapes.matrices[name]) for form in costs[name]} for name in costs}
        return self._fitted(sizes, costs, limit, overhead, workspace)

    def _fitted(
        self,
        sizes: dict[str, dict[Format, int]],
        costs: dict[str, Costs],
        limit: int,
        overhead: int,
        workspace: Workspace,
    ) -> dict[str, Format]:
        """The graphs' size depends a little on the formats. So the bytes for the weights are found by trial."""
        best, fits, fails = self.smallest, self._payload(self.smallest), limit - overhead + 1
        budget = fails - 1
        for _ in range(TRIALS):
            formats = allocate(sizes, costs, budget)
            spare = limit - self._overhead(formats, workspace) - self._payload(formats)
            if spare < 0:
                fails = self._payload(formats)
                budget = max(fails + spare, (fits + fails) // 2)
            else:
                best, fits, budget = formats, budget, (budget + fails) // 2
            if 0 <= spare < limit / 1000 or not fits < budget < fails:
                break
        return best

    def _require(self, nbytes: int, subject: str) -> None:
        if self.settings.max_size is not None and nbytes > self.settings.max_size:
            raise DeltaportError(
                f"the model cannot be built within {size(self.settings.max_size)}: "
                f"at the smallest formats {subject} {nbytes:,} bytes ({size(nbytes)})"
                + ". --no-vision leaves out its vision tower"
                * bool(self.source.definition.tower)
            )

    def _payload(self, formats: Formats) -> int:
        return sum(form.nbytes(*self.shapes.matrices[name]) for name, form in formats.items())

    def _overhead(self, formats: Formats, workspace: Workspace) -> int:
        """The bytes of the graphs, the float tensors and the alignment."""
        layout = Layout.of(self.shapes, formats)
        with TemporaryDirectory(dir=workspace.scratch) as name:
            folder = Path(name)
            write = write_decoder if self.settings.format == "genai" else write_programs
            write(self.source.definition, layout.tensors, layout.matrices, self.source.chat.vocabulary, folder)
            graphs = sum(file.stat().st_size for file in folder.rglob("*.onnx*"))
        return graphs + layout.nbytes - self._payload(formats)

    def _costs(self, tokens: Tensor, workspace: Workspace) -> dict[str, Costs]:
        """Runs the float model forwards, keeping each layer's input on disk, and then backwards."""
        definition, calibrated = self.source.definition, self.settings.quant == "awq"
        states = self.model.last_states(
            list(tokens), "Running the checkpoint", keep=lambda part, inputs: workspace.save(part, torch.stack(inputs))
        )
        gradients, table_costs = self._head_costs(states)
        costs = {OUTPUT: table_costs}
        for part in progress(dict.fromkeys(reversed(self.model.layers), 1), "Measuring sensitivity"):
            layer, forms = self.model.load(part), within(part, self.choices)
            linears = {f"{part}.{key}": each for key, each in quantized_linears(layer).items()}
            with (
                RoutedExperts(layer).priced(forms, calibrated) as routed,
                sketching(linears if self.settings.couples_rows else {}, workspace.save),
            ):
                found = layer_costs(
                    layer, partial(run_layer, layer), workspace.load(part), gradients, forms, calibrated
                )
            costs |= {f"{part}.{key}": cost for key, cost in (found | routed).items()}
            workspace.discard(part)
            del layer, linears

        rows = definition.checkpoint.rows(definition.embedding_name, tokens.flatten())
        lookups = lookup_costs(
            rows, gradients.flatten(0, 1) * definition.load("head").embedding_scale, self.choices[OUTPUT]
        )
        if definition.tied:
            costs[OUTPUT] = {form: cost + lookups[form] for form, cost in table_costs.items()}
        else:
            costs[EMBEDDING] = lookups
        if anchor_count(definition.table_rows):
            share = Anchors.choose(self.model.table, likelihoods(definition.table_rows, tokens)).remaining
            costs[OUTPUT] = {form: share * cost for form, cost in costs[OUTPUT].items()}
        # The draft layer changes the speed of a reply but never its words, so it keeps the smallest formats.
        return {name: dict.fromkeys(forms, 0.0) for name, forms in self.choices.items()} | costs

    def _head_costs(self, states: list[Tensor]) -> tuple[Tensor, Costs]:
        """Draws each next token from the model. Returns their losses' gradients at `states`, and the table's costs."""
        model, definition = self.model, self.source.definition
        head, generator = model.load("head"), torch.Generator().manual_seed(0)
        table, gradients = Sensitivity(definition.table_rows, definition.hidden, model.device), []
        for x in states:
            logits = model.logits(x)
            logits[:, self.source.chat.vocabulary :] = -torch.inf
            slopes = logits.softmax(1)
            del logits
            draws = torch.rand(len(x), 1, generator=generator).to(model.device)
            drawn = torch.searchsorted(slopes.cumsum(1), draws).clamp(max=self.source.chat.vocabulary - 1)
            slopes[torch.arange(len(x)), drawn[:, 0]] -= 1
            with torch.enable_grad():
                normed = head.norm(x := x.to(model.device).detach().requires_grad_())
            table.add(normed.detach(), slopes)
            upstream = sum((slopes[:, rows] @ model.table(rows) for rows in slabs(definition)), torch.zeros_like(x))
            gradients.append(torch.autograd.grad(normed, x, upstream)[0].cpu())
        sample = model.table(table.rows())
        return torch.stack(gradients), table.costs(sample, self.choices[OUTPUT], self.settings.quant == "awq")
