"""A traced call of a model, in which what layers remember becomes the inputs and outputs of a graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from export import ops
from export.definition import Definition
from export.graphs import leaves
from export.graphs.kernels import first_rows
from export.graphs.lengths import CONTEXT
from export.graphs.tracer import Tracer
from export.step import Recurrence, Step
from runtime.bundle.ports import DIGIT_BASE, VERIFY_WIDTH, Cache, Feed, Signal, State


class TracedStep(Step):
    def __init__(
        self,
        tracer: Tracer,
        width: int,
        model: Definition[Any],
        prefix: str = "",
        verifies: bool = False,
        takes_leaves: bool = False,
    ) -> None:
        """If it `verifies`, its outputs are right for all tokens, whatever `count` the states are taken at."""
        self.tracer, self.prefix, self.verifies = tracer, prefix, verifies
        hidden, self._tower = model.hidden, model.tower
        feed = tracer.input("feed", (width, hidden + 4), tracer.target.feed, Feed(numbers=("slot", "position")))
        embedded, *digits = feed.split([hidden, 2, 2], 1)
        self.places, positions = ((x.float() @ torch.tensor([[DIGIT_BASE], [1.0]])).int().flatten() for x in digits)
        super().__init__(positions, tracer.input("slots", (CONTEXT,), torch.int32, Signal(kind="slots")))
        self.embedded = tracer.target.stream(embedded)
        self.count = None if width == 1 else tracer.input("count", (1,), torch.int32, Signal(kind="count"))
        self.depths = tracer.input("depths", (width,), torch.int32, Signal(kind="depths")) if takes_leaves else None
        self.after_all: dict[str, Tensor] = {}
        """The states and caches after the whole call."""
        self.after_count: dict[str, Tensor] = {}
        """The states after the first `count` tokens."""
        self._declared = 0

    @property
    def rotary_positions(self) -> Tensor:
        """With a vision tower, some pairs add a token's row in its picture, and some its column."""
        if self._tower is None:
            return self.positions
        offsets = self.tracer.input("offsets", (len(self.positions), 2), port=Signal(kind="offsets"))
        return offsets @ self._tower.axes + self.positions.float()[:, None]

    def recur(self, owner: nn.Module, name: str, shape: tuple[int, ...], update: Recurrence, *rows: Tensor) -> Tensor:
        tracer, port = self.tracer, State(shape=(1, *shape))
        name, first_node = self._name("state"), len(tracer.builder.nodes)
        state = tracer.input(name, port.shape, port=port).reshape(shape)
        if self.depths is not None:
            update = leaves.recurrence(update, self.depths)
        if self.count is not None and tracer.target.padded:
            output, after = update(*rows, state, self.count)
            self.after_count[name] = after[None]
            return update(*rows, state, None)[0] if self.verifies else output
        output, after = update(*rows, state, None)
        self.after_all[name] = after[None]
        if self.count is not None:
            new, result = tracer.name(self.after_all[name]), tracer.name(output)
            in_place = tracer.builder.may_overwrite(name, new, result, first_node)
            tracer.ports[name] = State(shape=port.shape, in_place=in_place)
            # Only the first rows are kept, so that a long call's are freed as it goes.
            kept = (first_rows(tracer, x, torch.tensor([VERIFY_WIDTH])) for x in rows)
            accepted = (first_rows(tracer, x, self.count) for x in kept)
            self.after_count[name] = update(*accepted, state, None)[1][None]
        return output

    def attend(self, owner: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype, names = self.tracer.target.products, (self._name("cache"), self._name("cache"))
        port = Cache(dtype="float16" if dtype == torch.float16 else "float32", heads=k.shape[1], size=k.shape[2])
        keys, values = (self.tracer.input(name, port.shape(CONTEXT), dtype, port) for name in names)
        attend = ops.attend if self.depths is None else partial(leaves.attend, self.depths)
        output, *caches = attend(q, k, v, keys, values, self.places, self.slots)
        self.after_all.update(zip(names, caches, strict=True))
        return output

    def route(self, experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        assert self.tracer.target.experts
        return self.tracer.target.experts(self.tracer, experts, x, chosen, shares)

    def last_row(self, x: Tensor) -> Tensor:
        """The row of the last real token, (1, hidden)."""
        return x if self.count is None else x.index_select(0, self.count - 1)

    def _name(self, kind: str) -> str:
        self._declared += 1
        return f"{self.prefix}{kind}.{self._declared - 1}"
