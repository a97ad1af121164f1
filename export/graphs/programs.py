"""Writes a program for each target: traces its graphs, rewrites and checks them, and lists their ports."""

import gzip
import hashlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch

from export.definition import Definition
from export.genai.folder import GRAPH
from export.graphs.lengths import TOKENS
from export.graphs.model import TracedModel
from export.graphs.target import Key, Target
from export.graphs.targets import TARGETS, genai
from export.graphs.tower import tower_graphs
from runtime.bundle import Graph, Program, StoredMatrix, StoredTensor
from runtime.bundle.ports import COMMON_TOKENS
from runtime.errors import DeltaportError

log = logging.getLogger(__name__)


class UnfitGraph(DeltaportError):
    """A graph breaks a provider's rules."""


@torch.inference_mode()
def write_programs(
    definition: Definition[Any],
    tensors: Mapping[str, StoredTensor],
    matrices: Mapping[str, StoredMatrix],
    vocabulary: int,
    folder: Path,
    weights_digest: str = "",
) -> dict[str, Program]:
    """Equal graphs share one file. Fails if a provider that every bundle has would not run one of its own whole."""
    parts = {part: definition.load(part, "meta") for part in definition.text_parts}
    ternary = any(matrix.bits == 2 for matrix in matrices.values())
    files: dict[bytes, str] = {}
    programs: dict[str, Program] = {}
    for name, target in TARGETS.items():
        if not target.serves(matrices):
            continue
        model = TracedModel(definition, parts, tensors, matrices, target)
        try:
            graphs = {key: _finish(graph, target, _file(name, key)) for key, graph in _trace(model, vocabulary)}
        except UnfitGraph as error:
            if not target.optional:
                raise
            log.warning(f"The bundle will lack the program {name}: {error}")
            continue
        fingerprint, listed = hashlib.sha256(weights_digest.encode()), []
        for (role, width), graph in graphs.items():
            fingerprint.update(data := graph.SerializeToString())
            if (digest := hashlib.sha256(data).digest()) not in files:
                files[digest] = _write(folder / _file(name, (role, width)), data, target)
            listed.append(Graph(role=role, width=width, file=files[digest]))
        used = {port.name for graph in graphs.values() for port in (*graph.graph.input, *graph.graph.output)}
        programs[name] = Program(
            provider=target.provider,
            onnxruntime=max(target.onnxruntime, (ternary and target.two_bits) or ()),
            padded=target.padded,
            widths=target.widths,
            speculates=target.speculates,
            vendor_kernels=target.vendor_kernels,
            fingerprint=fingerprint.hexdigest(),
            graphs=tuple(listed),
            ports={name: port for name, port in model.ports.items() if name in used},
        )
    return programs


@torch.inference_mode()
def write_decoder(
    definition: Definition[Any],
    tensors: Mapping[str, StoredTensor],
    matrices: Mapping[str, StoredMatrix],
    vocabulary: int,
    folder: Path,
) -> None:
    """The genai format's one graph, in place of the programs."""
    parts = {part: definition.load(part, "meta") for part in definition.text_parts}
    graph = TracedModel(definition, parts, tensors, matrices, genai.TARGET).decoder(vocabulary)
    (folder / GRAPH).write_bytes(_finish(graph, genai.TARGET, GRAPH).SerializeToString())


def _trace(model: TracedModel, vocabulary: int) -> Iterator[tuple[Key, onnx.ModelProto]]:
    target = model.target
    drafts = target.speculates and "draft" in model.parts
    yield from ((key, make()) for key, make in target.own_graphs.items())
    yield ("head", None), model.head(vocabulary)
    if drafts and model.definition.table_rows > COMMON_TOKENS:
        yield ("shortlist", None), model.shortlist(COMMON_TOKENS)
    if target.leaps:
        yield ("embed", None), model.embed()
        yield ("sieve", None), model.sieve(vocabulary)
        yield ("advance", None), model.advance(vocabulary)
    yield from model.bodies(max(target.widths))
    if drafts:
        for width in target.widths if target.padded else [None]:
            yield ("draft", width), model.draft(width or TOKENS)
    if model.caches and target.weights_as_inputs:
        yield ("resize", None), model.resize()
    if model.states:
        yield ("reset", None), model.reset()
    if model.states and target.one_way_prompts:
        yield ("move", None), model.move()
    if tower := model.definition.tower:
        yield from tower_graphs(model, tower)


def _finish(graph: onnx.ModelProto, target: Target, file: str) -> onnx.ModelProto:
    for rewrite in target.rewrites:
        rewrite(graph)
    for fault in target.faults(graph) if target.faults else ():
        raise UnfitGraph(f"in {file}, {fault}")
    del graph.graph.value_info[:]  # ONNX Runtime infers these again
    return graph


def _write(file: Path, graph: bytes, target: Target) -> str:
    """A GPU has dozens of graphs, which shrink to a fifth. The CPU's must be files, to find the weights beside."""
    if target.weights_as_inputs:
        file, graph = file.with_suffix(".onnx.gz"), gzip.compress(graph, 6, mtime=0)
    file.write_bytes(graph)
    return file.name


def _file(program: str, key: Key) -> str:
    return "-".join(str(part) for part in (program, *key) if part) + ".onnx"
