"""One part of a bundle as a model of its own, whose graphs the runtime runs with only that part in memory."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from torch import Tensor, nn

from export.definition import Definition
from export.genai.session import Reader
from export.graphs.model import TracedModel
from export.graphs.target import Target
from export.graphs.targets import TARGETS, genai
from export.ops.scan import CHUNK
from export.pipeline.layout import Layout, within
from export.step import Step
from runtime.bundle import Bundle, Graph, Program, StoredMatrix, StoredTensor
from runtime.bundle.weights import ANCHORS, OUTPUT
from runtime.engine.graphs import Inputs
from runtime.engine.runner import Runner
from runtime.providers.cpu import Cpu
from runtime.providers.device import Wishes

TABLE_ROWS = 256
"""Of the output table, which reads the part's output."""
GENAI = "genai"
"""Names the genai format's graph among the programs."""


class Stage(nn.Module):
    """Any part of a model as a layer."""

    def __init__(self, part: str, module: Any) -> None:
        super().__init__()
        self.part, self.module = part, module

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self.part == "head":
            return self.module.norm(x)
        return self.module(x, -x, step) if self.part == "draft" else self.module(x, step)


class _PlainHead(nn.Module):
    """A norm would hide an error in the size of the output."""

    def norm(self, x: Tensor) -> Tensor:
        return x.float()


@dataclass(frozen=True)
class Excerpt:
    definition: Definition[Any]
    part: str

    @torch.inference_mode()
    def outline(self, floats: Layout) -> bytes:
        """The same for parts that differ only in their weights."""
        graph, _ = self._model(floats.tensors, {}, TARGETS["dml-plain"]).body(2, verifies=False)
        return graph.SerializeToString()

    def logits(self, bundle: Bundle, name: str, x: Tensor, calls: Sequence[tuple[int, int]]) -> Tensor:
        """What the program `name` makes of x (tokens, hidden). Each call reads some tokens, and keeps the first few.

        It runs on the CPU provider and in float32, so that an error cannot be put down to rounding.
        """
        if name == GENAI:
            return self._decoder_logits(bundle, x, [kept for _, kept in calls])
        model = self._model(bundle.manifest.tensors, bundle.manifest.matrices, _in_float32(TARGETS[name]))
        graphs = dict(_trace(model))
        program = bundle.manifest.programs[name].model_copy(update={"graphs": tuple(graphs), "ports": model.ports})
        manifest = bundle.manifest.model_copy(update={"tensors": {**bundle.manifest.tensors, **model.tensors}})
        runner = Runner(_Host(replace(bundle, manifest=manifest), graphs), program)
        sequence, rows = runner.start(len(x) + CHUNK), []
        if program.graph("deep"):
            sequence.deep_from = len(x) - 1
        for read, kept in calls:
            embeddings = x[len(sequence) :][: read if program.speculates else kept].numpy()
            call = runner.forward(sequence, Inputs([0] * len(embeddings), len(sequence), embeddings))
            rows += [scores.fetch().copy() for scores in call.all_scores()[:kept]]
            call.commit(kept)
        return torch.from_numpy(np.stack(rows))

    @torch.inference_mode()
    def _decoder_logits(self, bundle: Bundle, x: Tensor, lengths: list[int]) -> Tensor:
        model = self._model(bundle.manifest.tensors, bundle.manifest.matrices, _in_float32(genai.TARGET))
        graph = _rewritten(model.decoder(model.definition.table_rows, embeds=False), model.target)
        reader = Reader(cpu_session(graph.SerializeToString(), bundle.folder))
        return torch.cat([torch.from_numpy(reader.read(rows.numpy())) for rows in x.split(lengths)])

    @torch.inference_mode()
    def _model(
        self, tensors: Mapping[str, StoredTensor], matrices: Mapping[str, StoredMatrix], target: Target
    ) -> TracedModel:
        """The part is the only layer, and the output table is cut short."""
        definition = copy.copy(self.definition)
        definition.depth, definition.table_rows = 1, min(TABLE_ROWS, definition.table_rows)
        parts = {"layers.0": Stage(self.part, definition.load(self.part, "meta")), "head": _PlainHead()}
        table = {name: each.rows(0, definition.table_rows) for name, each in tensors.items() if name.startswith(OUTPUT)}
        table |= {name: each for name, each in tensors.items() if name.startswith(ANCHORS)}
        return TracedModel(
            definition, parts, self._first(tensors) | table, {**matrices, **self._first(matrices)}, target
        )

    def _first(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return {f"layers.0.module.{key}": value for key, value in within(self.part, named).items()}


def _in_float32(target: Target) -> Target:
    return replace(target, products=torch.float32, feed=torch.float32, stream=Tensor.float, int8_activations=False)


@torch.inference_mode()
def _trace(model: TracedModel) -> Iterator[tuple[Graph, onnx.ModelProto]]:
    for (role, width), graph in [(("head", None), model.head(model.definition.table_rows)), *model.bodies(CHUNK)]:
        listed = Graph.model_validate({"role": role, "width": width, "file": f"{role}-{width or 0}.onnx"})
        yield listed, _rewritten(graph, model.target)


def _rewritten(graph: onnx.ModelProto, target: Target) -> onnx.ModelProto:
    for rewrite in target.rewrites:
        rewrite(graph)
    del graph.graph.value_info[:]
    return graph


def cpu_session(graph: bytes, folder: Path) -> ort.InferenceSession:
    """For a graph whose weights are in `folder`."""
    options = ort.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.enable_cpu_mem_arena = False  # or each session would keep an unpacked matrix
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return ort.InferenceSession(graph, options, ["CPUExecutionProvider"])


class _Host(Cpu):
    """The CPU provider, for graphs that are in no file."""

    def __init__(self, bundle: Bundle, graphs: Mapping[Graph, onnx.ModelProto]) -> None:
        super().__init__(bundle, Wishes())
        self.sessions = {
            listed: cpu_session(graph.SerializeToString(), bundle.folder) for listed, graph in graphs.items()
        }

    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        return self.sessions[graph]
