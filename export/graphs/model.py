"""Traces the graphs of a model: its body, head and draft layer. docs/bundles.md describes their ports."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import onnx.parser
import torch
import torch.nn.functional as F
from torch import Tensor

from export.definition import Definition
from export.genai import ports
from export.graphs import lookahead
from export.graphs.builder import OPSET
from export.graphs.decoder import DecoderStep
from export.graphs.leaves import OnlyChains
from export.graphs.lengths import TOKENS
from export.graphs.matrices import in_slabs
from export.graphs.step import TracedStep
from export.graphs.target import Key, Target
from export.graphs.tracer import Tracer
from runtime.bundle import StoredMatrix, StoredTensor
from runtime.bundle.plan import plan_layout
from runtime.bundle.ports import CANDIDATES, VERIFY_WIDTH, Cache, Next, Port, Signal, State, Tape
from runtime.bundle.weights import ANCHORS, OUTPUT, PLACES, embedding_name


@dataclass
class TracedModel:
    definition: Definition[Any]
    parts: Mapping[str, Any]
    """The definition's parts, on the meta device."""
    tensors: Mapping[str, StoredTensor]
    matrices: Mapping[str, StoredMatrix]
    target: Target
    ports: dict[str, Port] = field(default_factory=dict)
    """Of all graphs traced so far."""

    @property
    def states(self) -> dict[str, State]:
        return {name: port for name, port in self.ports.items() if isinstance(port, State)}

    @property
    def caches(self) -> list[Cache]:
        return [port for port in self.ports.values() if isinstance(port, Cache)]

    @property
    def _would_take_leaves(self) -> bool:
        return self.target.leaves and "draft" in self.parts

    def bodies(self, widest: int) -> Iterator[tuple[Key, onnx.ModelProto]]:
        """The target's graphs that read up to `widest` tokens, and those that commit them."""
        target = self.target
        for width in [width for width in target.widths if width <= widest] if target.padded else [None]:
            verifies = target.speculates and (width is None or 1 < width <= VERIFY_WIDTH)
            try:
                body, commit = self.body(width or TOKENS, verifies, verifies and self._would_take_leaves)
            except OnlyChains:
                body, commit = self.body(width or TOKENS, verifies)
            yield ("body", width), body
            if commit:
                yield ("commit", width), commit
        if target.deep_attention:
            lowerings = {**target.lowerings, "deltaport::attend": target.deep_attention}
            deep, _ = replace(self, target=replace(target, lowerings=lowerings)).body(1, verifies=False)
            if any(port.name == "slots" for port in deep.graph.input):
                yield ("deep", 1), deep

    def body(self, width: int, verifies: bool, leaves: bool = False) -> tuple[onnx.ModelProto, onnx.ModelProto | None]:
        """The graph that reads `width` tokens.

        If it `verifies`, it writes a tape of the few values from which a second graph, `commit`, computes the
        recurrent states after any number of those tokens.
        """
        with self.tracing() as tracer:
            step = TracedStep(tracer, width, self.definition, verifies=verifies, takes_leaves=leaves)
            x = step.embedded
            for index in range(self.definition.depth):
                x = self.parts[f"layers.{index}"](x, step)
            hidden = self.parts["head"].norm(x)
            outputs = self._signals(tracer, last=step.last_row(hidden), **{} if width == 1 else {"hidden": hidden})
        after_all, after_count = self._next(tracer, step.after_all), self._next(tracer, step.after_count)
        if not verifies or not after_count:
            return tracer.builder.cut(outputs | after_count | after_all), None
        kept = tracer.builder.frontier("count", after_count.values())
        tape = {f"tape.{index}": value for index, value in enumerate(kept)}
        self.ports |= dict.fromkeys(tape, Tape())
        return tracer.builder.cut(outputs | after_all | tape), tracer.builder.cut(after_count, tape)

    def decoder(self, vocabulary: int, embeds: bool = True) -> onnx.ModelProto:
        """The whole model as one standard decoder. Unless it `embeds`, it takes embeddings in place of token ids."""
        with self.tracing() as tracer:
            if embeds:
                x = self._embedded(tracer, tracer.input(ports.IDS, (1, TOKENS), torch.int64).int().flatten())
            else:
                x = tracer.input(ports.EMBEDDINGS, (1, TOKENS, self.definition.hidden)).squeeze(0)
            step = DecoderStep(tracer)
            for index in range(self.definition.depth):
                step.layer = index
                x = self.parts[f"layers.{index}"](x, step)
            logits = self._logits(tracer, self.parts["head"].norm(x), self.definition.table_rows)
            outputs = {ports.LOGITS: logits[None][..., :vocabulary], **step.presents}  # padding is never sampled
        return tracer.builder.cut({name: tracer.name(value) for name, value in outputs.items()})

    def reset(self) -> onnx.ModelProto:
        """Fills the recurrent states of the bodies with zeros where they are, which is much quicker than an upload."""
        with self.tracing() as tracer:
            zero = tracer.input("zero", (1,), port=Signal(kind="zero"))
            zeros = {name: zero.expand(state.shape) for name, state in self.states.items()}
        return tracer.builder.cut(self._next(tracer, zeros))

    def move(self) -> onnx.ModelProto:
        """Copies the recurrent states to another set of buffers."""
        with self.tracing() as tracer:
            states = {name: tracer.input(name, state.shape) for name, state in self.states.items()}
        return tracer.builder.cut(self._next(tracer, states))

    def resize(self) -> onnx.ModelProto:
        """Copies the rows `sources` of any cache into a new one."""
        dtype = "float16" if self.target.products == torch.float16 else "float"
        return onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": {OPSET}]>
            resize ({dtype}[1, heads, context, size] cache, int32[rows] sources)
                => ({dtype}[1, heads, rows, size] result) {{ result = Gather<axis = 2>(cache, sources) }}""")

    def head(self, vocabulary: int) -> onnx.ModelProto:
        """Logits for any number of rows. On a GPU also the best few of each row, so that the rest can stay there."""
        with self.tracing() as tracer:
            logits = self._logits(tracer, self._hidden(tracer, TOKENS), self.definition.table_rows)
            outputs = {"logits": logits.float()}
            if self.target.candidates:
                outputs["candidates"] = self._candidates(logits, vocabulary)
        return tracer.builder.cut(self._signals(tracer, **outputs))

    def sieve(self, vocabulary: int) -> onnx.ModelProto:
        """The head for one row, whose candidates are the best that a constraint allows."""
        with self.tracing() as tracer:
            logits = self._logits(tracer, self._hidden(tracer, 1), self.definition.table_rows)
            banned = tracer.input("banned", (math.ceil(vocabulary / 8),), torch.int32, Signal(kind="banned"))
            candidates = self._candidates(lookahead.sieved(logits[:, :vocabulary], banned), vocabulary)
            outputs = {"logits": logits.float(), "candidates": candidates}
        return tracer.builder.cut(self._signals(tracer, **outputs))

    def shortlist(self, rows: int) -> onnx.ModelProto:
        """The logits of the head's first `rows` for one hidden state, and then that state, to be read at once."""
        with self.tracing() as tracer:
            hidden = self._hidden(tracer, 1)
            shortlist = torch.cat([self._logits(tracer, hidden, rows).float(), hidden], 1)
        return tracer.builder.cut(self._signals(tracer, shortlist=shortlist))

    def draft(self, width: int) -> onnx.ModelProto:
        """Reads hidden states with the tokens that follow them, and gives the head's input for one token further.

        A graph for prompts only fills the caches, which takes a third of the work.
        """
        head = self.parts["head"]
        with self.tracing() as tracer:
            step = TracedStep(tracer, width, self.definition, "draft.")
            hidden = self._hidden(tracer, width)
            if width == VERIFY_WIDTH and "depths" in self.ports:
                hidden = hidden.index_select(0, tracer.input("path", (width,), torch.int32, Signal(kind="path")))
            last = head.draft_norm(step.last_row(self.parts["draft"](hidden * head.restore, step.embedded, step)))
        fills = self.target.padded and width > VERIFY_WIDTH and step.after_all
        outputs = {} if fills else self._signals(tracer, last=last)
        return tracer.builder.cut(outputs | self._next(tracer, step.after_all))

    def embed(self) -> onnx.ModelProto:
        """Makes `feed` and `count` from one small upload. Each row has a token, its four digits, and the count."""
        with self.tracing() as tracer:
            tokens, digits, counts = tracer.input("ids", (TOKENS, 6), port=Signal(kind="ids")).split([1, 4, 1], 1)
            outputs = {"feed": self._feed(tracer, tokens, digits), "count": counts[:1].flatten().int()}
        return tracer.builder.cut({name: tracer.name(value) for name, value in outputs.items()})

    def advance(self, vocabulary: int) -> onnx.ModelProto:
        """Makes the feed of the next token from the head's candidates and a plan, and renews the plan."""
        layout = plan_layout(vocabulary)
        with self.tracing() as tracer:
            candidates = tracer.input("candidates", (1, 2 * min(CANDIDATES, vocabulary)))
            row = tracer.input("plan", (1, sum(layout.values())), port=Signal(kind="plan"))
            plan = dict(zip(layout, row.split(list(layout.values()), 1), strict=True))
            token = torch.where(plan["token"] < 0, lookahead.draw(candidates, plan), plan["token"])
            feed, next_plan = self._feed(tracer, token, plan["digits"]), lookahead.advanced(plan, token, candidates)
        return tracer.builder.cut({"feed": tracer.name(feed)} | self._signals(tracer, next_plan=next_plan))

    def _logits(self, tracer: Tracer, hidden: Tensor, rows: int) -> Tensor:
        """Of the head's first `rows`. Its slabs have a power of two of them, so that the shortlist shares its own."""
        first_row = 0 if rows < self.definition.table_rows else None
        table = tracer.bind(torch.empty(rows, self.definition.hidden, device="meta"), OUTPUT, first_row)
        if self.target.slab and table.numel() > self.target.slab:
            logits = in_slabs(tracer, hidden, table, 1 << (self.target.slab // table.shape[1]).bit_length() - 1)
        else:
            logits = F.linear(hidden, table)
        if ANCHORS not in self.matrices:
            return logits
        anchors, places = self._anchors(tracer, rows, first_row)
        return logits + F.linear(hidden, anchors).index_select(1, places)

    def _anchors(self, tracer: Tracer, rows: int, first_row: int | None = None) -> tuple[Tensor, Tensor]:
        """The output table's anchors, and the places among them of its `rows`."""
        anchors = torch.empty(self.tensors[f"{ANCHORS}.scales"].shape[0], self.definition.hidden, device="meta")
        places = torch.empty(rows, dtype=torch.int32, device="meta")
        return tracer.bind(anchors, ANCHORS), tracer.bind(places, PLACES, first_row)

    def _candidates(self, logits: Tensor, vocabulary: int) -> Tensor:
        assert self.target.candidates
        values, ids = self.target.candidates(logits, vocabulary, min(CANDIDATES, vocabulary))
        return torch.cat([values.float(), ids.float()], 1)

    def _feed(self, tracer: Tracer, tokens: Tensor, digits: Tensor) -> Tensor:
        last = self.definition.table_rows - 1
        tokens = tokens.int().flatten().clamp(0, last)  # after NaN logits, a draw may be any number
        return torch.cat([self._embedded(tracer, tokens), digits], 1)

    def _embedded(self, tracer: Tracer, tokens: Tensor) -> Tensor:
        rows, hidden = self.definition.table_rows, self.definition.hidden
        name = embedding_name(self.tensors)

        def look_up(table: Tensor, ids: Tensor) -> Tensor:
            return lookahead.table_rows(tracer.packed(table) or table, ids)[:, :hidden]

        embedded = look_up(tracer.bind(torch.empty(rows, hidden, device="meta"), name), tokens)
        if name == OUTPUT and ANCHORS in self.matrices:
            anchors, places = self._anchors(tracer, rows)
            embedded = embedded + look_up(anchors, places.index_select(0, tokens))
        return embedded * self.parts["head"].embedding_scale

    def _hidden(self, tracer: Tracer, width: int) -> Tensor:
        return tracer.input("hidden", (width, self.definition.hidden), port=Signal(kind="hidden"))

    @contextmanager
    def tracing(self) -> Iterator[Tracer]:
        tracer = Tracer(self.target, self.tensors, self.matrices)
        for part, module in self.parts.items():
            for key, tensor in module.state_dict(keep_vars=True).items():
                tracer.bind(tensor, f"{part}.{key}")
        with tracer:
            yield tracer
        self.ports |= tracer.ports

    def _signals(self, tracer: Tracer, **outputs: Tensor) -> dict[str, str]:
        self.ports |= {kind: Signal.model_validate({"kind": kind}) for kind in outputs}
        return {kind: tracer.name(value) for kind, value in outputs.items()}

    def _next(self, tracer: Tracer, states: Mapping[str, Tensor]) -> dict[str, str]:
        self.ports |= {f"next.{name}": Next(of=name) for name in states}
        return {f"next.{name}": tracer.name(value) for name, value in states.items()}
