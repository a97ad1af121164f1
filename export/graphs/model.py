"""Traces the graphs of a model: its body, head and draft layer. Their ports are in docs/bundles.md."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import helper
from torch import Tensor, nn

from export import ops
from export.definition import Definition
from export.graphs.builder import OPSET
from export.graphs.experts import route
from export.graphs.kernels import first_rows
from export.graphs.targets import Target
from export.graphs.tracer import CONTEXT, TOKENS, Tracer
from export.step import Recurrence, Step
from runtime.bundle import CANDIDATES, POSITION_BASE, VERIFY_WIDTH, StateTensor, StoredMatrix, StoredTensor

SLAB_WEIGHTS = 2**25
"""DirectML's generic kernel unpacks a whole matrix into scratch memory, so the head is multiplied in slabs."""


class TracedStep(Step):
    """Turns what layers remember into graph inputs and outputs."""

    def __init__(self, tracer: Tracer, width: int, hidden: int, prefix: str) -> None:
        self.tracer, self.prefix = tracer, prefix
        embedded, digits = tracer.input("feed", (width, hidden + 2), tracer.target.products).split([hidden, 2], 1)
        positions = (digits.float() @ torch.tensor([[POSITION_BASE], [1.0]])).int().flatten()
        super().__init__(positions, tracer.input("slots", (CONTEXT,), torch.int32))
        self.embedded = embedded.float()
        self.count = None if width == 1 else tracer.input("count", (1,), torch.int32)
        self.states: dict[str, StateTensor] = {}
        self.after_all: dict[str, Tensor] = {}
        """The states and caches after the whole call."""
        self.after_count: dict[str, Tensor] = {}
        """The states after the first `count` tokens."""

    def recur(self, owner: nn.Module, name: str, shape: tuple[int, ...], update: Recurrence, *rows: Tensor) -> Tensor:
        name, state = self._declare("state", (1, *shape), torch.float32)
        first_node, state = len(self.tracer.builder.nodes), state.reshape(shape)
        if self.count is not None and self.tracer.target.static:
            output, after = update(*rows, state, self.count)
            self.after_count[name] = after[None]
            return output
        output, after = update(*rows, state, None)
        self.after_all[name] = after[None]
        if not self.tracer.target.static:
            new, result = self.tracer.name(self.after_all[name]), self.tracer.name(output)
            in_place = self.tracer.builder.may_overwrite(name, new, result, first_node)
            self.states[name] = self.states[name].model_copy(update={"in_place": in_place})
        if self.count is not None:  # only the first rows are kept, so that a long call's are freed as it goes
            kept = (first_rows(self.tracer, x, torch.tensor([VERIFY_WIDTH])) for x in rows)
            accepted = (first_rows(self.tracer, x, self.count) for x in kept)
            self.after_count[name] = update(*accepted, state, None)[1][None]
        return output

    def attend(self, owner: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        shape, dtype = (1, k.shape[1], CONTEXT, k.shape[2]), self.tracer.target.products
        (keys_name, keys), (values_name, values) = (self._declare("cache", shape, dtype) for _ in range(2))
        output, self.after_all[keys_name], self.after_all[values_name] = ops.attend(
            q, k, v, keys, values, self.positions, self.slots
        )
        return output

    def route(self, experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return route(self.tracer, experts, x, chosen, shares)

    def last_row(self, x: Tensor) -> Tensor:
        """The row of the last real token, (1, hidden)."""
        return x if self.count is None else x.index_select(0, self.count - 1)

    def _declare(self, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[str, Tensor]:
        name = f"{self.prefix}{kind}.{len(self.states)}"
        sizes = tuple("context" if size == CONTEXT else size for size in shape)
        self.states[name] = StateTensor.model_validate({"dtype": str(dtype).removeprefix("torch."), "shape": sizes})
        return name, self.tracer.input(name, shape, dtype)


@dataclass
class TracedModel:
    definition: Definition[Any]
    parts: Mapping[str, Any]
    """The definition's parts, on the meta device."""
    tensors: Mapping[str, StoredTensor]
    matrices: Mapping[str, StoredMatrix]
    target: Target

    def body(
        self, width: int, verifies: bool
    ) -> tuple[onnx.ModelProto, onnx.ModelProto | None, dict[str, StateTensor]]:
        """The graph that reads `width` tokens, and its states.

        If it `verifies`, it writes a tape of the few values from which a second graph, `commit`, computes the
        recurrent states after any number of those tokens.
        """
        with self._tracer() as tracer:
            step = TracedStep(tracer, width, self.definition.hidden, "")
            x = step.embedded
            for index in range(self.definition.depth):
                x = self.parts[f"layers.{index}"](x, step)
            hidden = self.parts["head"].norm(x)
            outputs = {"last": step.last_row(hidden)} | ({} if width == 1 else {"hidden": hidden})
        ports = {name: tracer.name(value) for name, value in outputs.items()}
        after_all, after_count = (_next(tracer, states) for states in (step.after_all, step.after_count))
        if not verifies or not after_count:
            return tracer.builder.cut(ports | after_count | after_all), None, step.states
        kept = tracer.builder.frontier("count", after_count.values())
        tape = {f"tape.{index}": value for index, value in enumerate(kept)}
        return tracer.builder.cut(ports | after_all | tape), tracer.builder.cut(after_count, tape), step.states

    def reset(self, states: Mapping[str, StateTensor]) -> onnx.ModelProto:
        """Fills recurrent states with zeros where they are, which is much quicker than uploading them."""
        with Tracer(self.target, {}, {}) as tracer:
            zero = tracer.input("zero", (1,))
            zeros = {name: tracer.name(zero.expand(state.sized(0))) for name, state in states.items()}
        return tracer.builder.cut(zeros)

    def head(self, vocabulary: int) -> onnx.ModelProto:
        """Logits for any number of rows. On a GPU also the best few of each row, so that the rest can stay there."""
        with self._tracer() as tracer:
            hidden = tracer.input("hidden", (TOKENS, self.definition.hidden))
            outputs = {"logits": self._logits(tracer, hidden).float()}
            if self.target.provider == "dml":
                values, ids = outputs["logits"][:, :vocabulary].topk(min(CANDIDATES, vocabulary))
                outputs["candidates"] = torch.cat([values, ids.float()], 1)
        return tracer.builder.cut({name: tracer.name(value) for name, value in outputs.items()})

    def guess(self, vocabulary: int) -> onnx.ModelProto:
        """The likeliest token after one row, and its probability: much less work for a GPU than sorting candidates."""
        with self._tracer() as tracer:
            chances = self._logits(tracer, tracer.input("hidden", (1, self.definition.hidden))).float().softmax(1)
            real = chances[:, :vocabulary]
            best = torch.cat([real.argmax(1, keepdim=True).float(), real.amax(1, keepdim=True)], 1)
        return tracer.builder.cut({"best": tracer.name(best)})

    def draft(self, width: int) -> tuple[onnx.ModelProto, dict[str, StateTensor]]:
        """Reads hidden states with the tokens that follow them, and gives the head's input for one token further."""
        head = self.parts["head"]
        with self._tracer() as tracer:
            step = TracedStep(tracer, width, self.definition.hidden, "draft.")
            hidden = tracer.input("hidden", (width, self.definition.hidden)) * head.restore
            last = head.draft_norm(step.last_row(self.parts["draft"](hidden, step.embedded, step)))
        return tracer.builder.cut({"last": tracer.name(last)} | _next(tracer, step.after_all)), step.states

    def _logits(self, tracer: Tracer, hidden: Tensor) -> Tensor:
        rows, columns = self.definition.table_rows, self.definition.hidden
        if not self.target.static:
            return F.linear(hidden, tracer.bind(torch.empty(rows, columns, device="meta"), "output.weight"))
        slab, logits = SLAB_WEIGHTS // columns, list[Tensor]()
        for first in range(0, rows, slab):
            table = torch.empty(min(slab, rows - first), columns, device="meta")
            if logits:  # reading the last slab's result keeps DirectML from running both at once, each with scratch
                hidden = torch.where(torch.tensor(True), hidden.to(logits[-1].dtype), logits[-1][:, :1])
            logits.append(F.linear(hidden, tracer.bind(table, "output.weight", first)))
        return torch.cat(logits, 1)

    def _tracer(self) -> Tracer:
        tracer = Tracer(self.target, self.tensors, self.matrices)
        for part, module in self.parts.items():
            for key, tensor in module.state_dict(keep_vars=True).items():
                tracer.bind(tensor, f"{part}.{key}")
        return tracer


def transfer_graph() -> onnx.ModelProto:
    """No nodes, and a port for each type that is both input and output: a session on it copies to and from a GPU."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(name)), None)
        for name in ("float32", "float16", "int32", "uint8")
    ]
    graph = helper.make_graph([], "transfer", ports, ports)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)


def _next(tracer: Tracer, states: Mapping[str, Tensor]) -> dict[str, str]:
    return {f"next.{name}": tracer.name(value) for name, value in states.items()}
