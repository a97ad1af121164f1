"""Traces the graphs of a vision tower. All take their weights as inputs, so that two serve every block."""

from collections.abc import Iterator
from dataclasses import replace

import onnx
import torch
from torch import Tensor

from export.graphs.lengths import CONTEXT, TOKENS
from export.graphs.model import TracedModel
from export.graphs.target import Key
from export.ops.attention import write_rows
from export.tower import MERGE, PATCH, Tower
from runtime.bundle import Role
from runtime.bundle.vision import BLOCKS


def tower_graphs(model: TracedModel, tower: Tower) -> Iterator[tuple[Key, onnx.ModelProto]]:
    parts = {part: model.definition.load(part, "meta") for part in (PATCH, f"{BLOCKS}0", MERGE)}
    patch, block, merger = parts.values()
    target = replace(model.target, weights_as_inputs=True, int8_activations=False, slab=None)
    group = tower.vision.merge**2
    with replace(model, parts=parts, target=target).tracing() as t:
        pixels = t.input("pixels", (TOKENS, group, patch.project.in_features))
        stream = t.input("stream", (TOKENS, group, patch.project.out_features))
        shares, places = (t.input(name, (TOKENS, group, 2)) for name in ("shares", "places"))
        rows, absent = t.input("rows", (TOKENS, group), torch.int32).flatten(), t.input("absent", (CONTEXT,))
        keys, values = (t.input(name, (1, block.heads, CONTEXT, block.head_size)) for name in ("keys", "values"))

        k, v = block.project(stream, places)
        graphs: dict[Role, dict[str, Tensor]] = {
            "patch": {"embedded": patch(pixels, shares)},
            "project": {"next.keys": write_rows(keys, rows, k), "next.values": write_rows(values, rows, v)},
            "mix": {"next.stream": block(stream, places, keys, values, absent > 0)},
            "merge": {"embeddings": merger(stream)},
        }
    for role, outputs in graphs.items():
        yield (role, None), t.builder.cut({name: t.name(value) for name, value in outputs.items()})
