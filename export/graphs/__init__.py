"""From a model's definition to the ONNX graphs of a bundle."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from export.definition import Definition
from export.graphs import aten, kernels, matrices  # noqa: F401 - they register their lowerings
from export.graphs.directml import bias_activated_products, check_directml, gather_partial_views
from export.graphs.model import TracedModel, transfer_graph
from export.graphs.targets import TARGETS, Target
from export.graphs.tracer import TOKENS
from export.ops.scan import CHUNK
from runtime.bundle import VERIFY_WIDTH, Program, StoredMatrix, StoredTensor

MAX_CALL_PRODUCTS = 3e11
"""Multiplications in one GPU call. Much longer calls make Windows reset a small Radeon."""
CPU_WIDTH = 256


@torch.inference_mode()
def write_graphs(
    definition: Definition[Any],
    tensors: Mapping[str, StoredTensor],
    matrices: Mapping[str, StoredMatrix],  # noqa: F811
    vocabulary: int,
    folder: Path,
) -> dict[str, Program]:
    """Writes the graphs of every target into `folder`, or fails if DirectML would not run one of its own whole."""
    parts = {part: definition.load(part, "meta") for part in definition.parts}
    weights = sum(tensor.numel() for part in parts.values() for tensor in part.parameters())
    files: dict[bytes, str] = {}

    def write(name: str, target: Target, graph: onnx.ModelProto) -> str:
        if target.provider == "dml":
            gather_partial_views(graph)
            bias_activated_products(graph)
            check_directml(graph, name)
        del graph.graph.value_info[:]  # ONNX Runtime infers these again
        data = graph.SerializeToString()
        if (digest := hashlib.sha256(data).digest()) not in files:
            files[digest] = f"{name}.onnx"
            (folder / files[digest]).write_bytes(data)
        return files[digest]

    programs = {}
    for name, target in TARGETS.items():
        if target.fallback and target.provider == "cpu" and not matrices:
            continue
        model, widths = TracedModel(definition, parts, tensors, matrices, target), _widths(target, weights)
        graphs = {"head": model.head(vocabulary)}
        if target.provider == "dml":
            graphs["transfer"] = transfer_graph()
        if target.static and "draft" in parts and not target.fallback:
            graphs["guess"] = model.guess(vocabulary)
        for width in widths if target.static else [TOKENS]:
            suffix = f"-{width}" if target.static else ""
            verifies = width in (VERIFY_WIDTH, TOKENS) and not target.fallback
            graphs[f"body{suffix}"], commit, states = model.body(width, verifies)
            if commit:
                graphs["commit"] = commit
            if "draft" in parts and not target.fallback:
                graphs[f"draft{suffix}"], draft_states = model.draft(width)
                states |= draft_states
        if recurrent := {key: state for key, state in states.items() if not state.is_cache}:
            graphs["reset"] = model.reset(recurrent)
        programs[name] = Program(
            provider=target.provider,
            needs=target.needs,
            widths=widths,
            speculates=not target.fallback,
            states=states,
            graphs={role: write(f"{name}-{role}", target, graph) for role, graph in graphs.items()},
        )
    return programs


def _widths(target: Target, weights: int) -> tuple[int, ...]:
    if not target.static:
        return (CPU_WIDTH if "scan" in target.fused else CHUNK,)
    widest = min(max(2 ** int(math.log2(MAX_CALL_PRODUCTS / weights)), 32), 512)
    chunk = min(CHUNK, widest)
    return (1, chunk) if target.fallback else tuple(sorted({1, VERIFY_WIDTH, chunk, widest}))
