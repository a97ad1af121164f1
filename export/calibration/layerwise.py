"""Runs a whole model in PyTorch with one layer in memory: all the text passes a layer before the next is loaded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from export.calibration.experts import RoutedExperts
from export.definition import Definition
from export.pipeline.layout import slabs
from export.pipeline.progress import progress
from export.pipeline.settings import WINDOW
from export.step import Step
from quantize.formats import FINE, ORDER, Format, QuantizedMatrix
from quantize.products import FastLinears, linear
from runtime.bundle import Bundle
from runtime.bundle.vision import View
from runtime.bundle.weights import ANCHORS, EMBEDDING, OUTPUT, PLACES
from runtime.engine.tower import patches


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """Runs one sequence (tokens, hidden) on the layer's device. A long one goes in pieces, to bound memory."""
    device = next(layer.parameters(), x).device
    step = Step.start(min(len(x), WINDOW), device, context=len(x))
    outputs: list[Tensor] = []
    for piece in x.to(device).split(WINDOW):
        step = step.then(len(piece)) if outputs else step
        with FastLinears():
            outputs.append(layer(piece, step))
    return torch.cat(outputs)


class FloatModel:
    """The checkpoint, in float32."""

    def __init__(self, definition: Definition, device: torch.device) -> None:
        self.definition, self.device = definition, device
        self.layers = definition.parts[: definition.depth]

    def load(self, part: str) -> Any:
        return self.definition.load(part, self.device)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.definition.embed(tokens)

    def table(self, rows: slice | Tensor) -> Tensor:
        """Rows of the output table."""
        return self.definition.checkpoint.rows(self.definition.output_name, rows).to(self.device)

    def last_states(
        self, sequences: list[Tensor], title: str, keep: Callable[[str, list[Tensor]], None] | None = None
    ) -> list[Tensor]:
        """The last layer's output (tokens, hidden) for each sequence. `keep` is shown each layer's name and input."""
        states = [self.embed(tokens) for tokens in sequences]
        for part in progress(dict.fromkeys(self.layers, 1), title):
            if keep:
                keep(part, states)
            layer = self.load(part)
            states = [run_layer(layer, x).cpu() for x in states]
            del layer
        return states

    def see(self, view: View) -> Tensor:
        """The vision tower's embeddings (tokens, hidden)."""
        tower = self.definition.tower
        assert tower
        inputs = {name: torch.from_numpy(x).to(self.device) for name, x in patches(view, tower.vision).items()}
        first, *blocks, last = tower.parts
        x = self.load(first)(inputs["pixels"], inputs["shares"])
        for block in map(self.load, blocks):
            keys, values = (rows.transpose(0, 1)[None] for rows in block.project(x, inputs["places"]))
            x = block(x, inputs["places"], keys, values, torch.tensor(False, device=self.device))
        return self.load(last)(x)

    def logits(self, states: Tensor) -> Tensor:
        """(tokens, table rows), from the last layer's output (tokens, hidden)."""
        normed = self.load("head").norm(states.to(self.device))
        logits = normed.new_empty(len(states), self.definition.table_rows)
        for rows in slabs(self.definition):
            logits[:, rows] = linear(normed, self.table(rows))
        return logits


class StoredModel(FloatModel):
    """The weights of a bundle in the checkpoint's layers. It measures a bundle that is too large to load."""

    def __init__(self, definition: Definition, device: torch.device, bundle: Bundle) -> None:
        super().__init__(definition, device)
        self.bundle = bundle

    def load(self, part: str) -> Any:
        module = super().load(part)
        for key, tensor in module.state_dict().items():
            if not tensor.is_meta:
                tensor.copy_(self._read(f"{part}.{key}", tensor.shape[-1]))
        RoutedExperts(module).read_from(lambda key, columns, rows: self._read(f"{part}.{key}", columns, rows))
        return module

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._read(OUTPUT if self.definition.tied else EMBEDDING, self.definition.hidden, tokens)
        return rows * self.load("head").embedding_scale.cpu()

    def table(self, rows: slice | Tensor) -> Tensor:
        return self._read(OUTPUT, self.definition.hidden, rows).to(self.device)

    def _read(self, name: str, columns: int, rows: slice | Tensor = slice(None)) -> Tensor:
        manifest, which = self.bundle.manifest, rows.numpy() if isinstance(rows, Tensor) else rows

        def field(key: str) -> Tensor:
            return torch.from_numpy(np.array(self.bundle.tensor(key)[which]))

        if (matrix := manifest.matrices.get(name)) is None:
            return field(name)
        packed = {
            key: field(f"{name}.{key}") for key in ("codes", "scales", "zeros") if f"{name}.{key}" in manifest.tensors
        }
        form = Format(matrix.bits, matrix.block, "zeros" in packed)
        values = QuantizedMatrix.unpack(form, columns, packed).dequantize()
        if f"{name}.{FINE}" in manifest.matrices:  # only a layer's matrices have fine rows, and those are read whole
            values = torch.cat([values, self._read(f"{name}.{FINE}", columns)])[field(f"{name}.{ORDER}")]
        if name == OUTPUT and ANCHORS in manifest.matrices:
            values += self._read(ANCHORS, columns, field(PLACES))
        return values
