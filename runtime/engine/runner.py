"""Runs a model over a sequence, one call at a time."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from weakref import proxy

import numpy as np

from runtime.bundle import Program
from runtime.bundle.ports import VERIFY_WIDTH, Feed
from runtime.bundle.vision import Place, Tile
from runtime.bundle.weights import EMBEDDING_SCALE, Table, embedding_name
from runtime.engine.graphs import Graphs, Inputs, digits
from runtime.engine.scores import Scores, finite
from runtime.engine.sequence import Sequence
from runtime.engine.sight import Sight
from runtime.providers.device import Device

FAST_TOKEN = 0.035
"""A GPU that takes no more seconds for a token loses a share worth saving to each round trip."""
_UNTIMED_OVERHEAD = 64
"""Where nothing was timed, a call is taken to cost as much as this many tokens, beside its own."""
_DOUBLING_DEPTH = 8192
"""A cautious guess at the depth where a call takes twice as long. For Qwen3.5 it is about 20,000."""
_LONGEST_DEEP_CALL = 1.2
"""In seconds. Windows resets a GPU whose call takes 2."""
LAST = {"hidden": "last"}
"""The route by which a graph reads the hidden state of the latest token."""


@dataclass(frozen=True, eq=False)
class Call:
    """The results of `Runner.forward`, which hold until the next one."""

    runner: Runner
    """A weak proxy, or the runner and its latest call would keep each other, and the GPU's memory, alive."""
    sequence: Sequence
    inputs: Inputs
    width: int
    sides: tuple[int, int]

    @property
    def hidden(self) -> dict[str, str]:
        """The route by which another graph reads its hidden states."""
        return LAST if self.width == 1 else {}

    @property
    def divisible(self) -> bool:
        """Whether `commit` can keep fewer tokens than the call read."""
        return self.runner.program.speculates and self.width <= VERIFY_WIDTH

    def scores(self, candidates: bool = True) -> Scores:
        """What follows the last token. Without a GPU's `candidates`, nothing is read from it yet."""
        return self.runner.head(1, LAST, candidates)[0]

    def all_scores(self, candidates: bool = True) -> list[Scores]:
        """What follows each token."""
        return self.runner.head(self.width, self.hidden, candidates)[: len(self.inputs)]

    def commit(self, count: int) -> None:
        """Advances the sequence over the first `count` tokens. It may be called again, with fewer."""
        program, partly = self.runner.program, count < len(self.inputs)
        assert 0 < count <= self.inputs.chain
        assert self.divisible or not partly
        self.sequence.unsettle(self.inputs.slot)
        if (partly or program.padded) and program.graph("commit", self.width):  # a padded body leaves only a tape
            uploads = {"count": np.array([count], np.int32)}
            self.runner.graphs.run("commit", self.width, self.sequence, self.sides, uploads=uploads)
        self.sequence.settle(self.inputs.keys[:count], self.sides[1])


class Runner:
    def __init__(self, device: Device, program: Program, seconds: Mapping[int, float] | None = None) -> None:
        """`seconds` has the widths that calls may have, each with the time of a call. By default, all may."""
        self.device, self.program = device, program
        self.seconds = seconds or {width: _UNTIMED_OVERHEAD + width for width in program.widths}
        self.graphs, self.sight = Graphs(device, program), Sight(device, program)
        bundle = device.bundle
        self._embedding = Table(bundle, embedding_name(bundle.manifest.tensors))
        self._embedding_scale, self.vocabulary = np.array(bundle.tensor(EMBEDDING_SCALE)), bundle.manifest.vocabulary
        self._overwrites = all(state.in_place for state in program.states.values())
        """Whether a single token, which is never taken back, stays on its side. That spares the CPU a copy."""
        self._feed = next(port for port in program.ports.values() if isinstance(port, Feed))
        self.latest: Call | None = None

    @property
    def widths(self) -> list[int]:
        return sorted(self.seconds)

    @property
    def leaps(self) -> bool:
        """Whether the device looks up embeddings and draws tokens by itself, which spares it round trips."""
        return self.seconds.get(1, math.inf) <= FAST_TOKEN and self.program.graph("advance") is not None

    @property
    def takes_leaves(self) -> bool:
        return "depths" in self.program.ports

    def start(self, context: int) -> Sequence:
        return Sequence(self.device, self.program, context)

    def cut(self, sequence: Sequence, start: int, end: int, pauses: Iterable[int] = ()) -> Iterator[int]:
        """Where each call ends that reads from `start` to `end`. One ends at each of `pauses` in between."""
        for pause in sorted({end, *(pause for pause in pauses if pause < end)}):
            while start < pause:
                start += self._span(sequence, start, pause - start)
                yield start

    def _span(self, sequence: Sequence, start: int, tokens: int) -> int:
        """How many of `tokens` the next call should read, by the width that would be soonest done with them all."""

        def fits(width: int) -> bool:
            """Padding never makes the caches grow."""
            return start + width <= sequence.capacity_for(start + min(width, tokens)) + sequence.spare

        def is_short(width: int) -> bool:
            """Attention slows calls down as the context fills."""
            slowdown = 1 + start / _DOUBLING_DEPTH
            return width <= VERIFY_WIDTH or slowdown <= 3 or slowdown * self.seconds[width] <= _LONGEST_DEEP_CALL

        widths = [width for width in self.widths if (fits(width) and is_short(width)) or not self.program.padded]
        if tokens >= widths[-1]:
            return widths[-1]
        return min(tokens, min(widths, key=lambda width: math.ceil(tokens / width) * self.seconds[width]))

    def width_for(self, tokens: int) -> int:
        return next(width for width in self.widths if width >= tokens) if self.program.padded else tokens

    def forward(self, sequence: Sequence, inputs: Inputs, width: int | None = None) -> Call:
        """Computes the hidden states of `inputs`, which follow the sequence. `commit` must come next."""
        assert sequence.settled
        assert inputs.slot == len(sequence)
        width = width or self.width_for(len(inputs))
        uploads = self.feed(sequence, inputs, width)
        if self.latest and min(self.latest.width, width) > VERIFY_WIDTH:
            self.device.read(self.graphs.named["last"])  # or a GPU would queue a whole prompt, past any cancellation
        sequence.reserve(len(sequence) + max(len(inputs), width - sequence.spare))
        if width > VERIFY_WIDTH and sequence.side != 0 and self.program.graph("move"):
            self.graphs.run("move", 1, sequence, (sequence.side, 0))  # so that a prompt needs only one recording
            sequence.settle([], 0)
        sides = sequence.side, sequence.side if width == 1 and self._overwrites else int(sequence.side == 0)
        self.latest = Call(proxy(self), sequence, inputs, width, sides)
        sequence.unsettle(len(sequence))
        self.graphs.run(sequence.body(width), width, sequence, sides, uploads=uploads)
        return self.latest

    def read(self, sequence: Sequence, tokens: list[int]) -> Call:
        """Advances the sequence over tokens that fit one call."""
        call = self.forward(sequence, Inputs(tokens, len(sequence)))
        call.commit(len(tokens))
        return call

    def feed(
        self, sequence: Sequence, inputs: Inputs, width: int, placed: list[int] | None = None
    ) -> dict[str, np.ndarray]:
        """What to upload for a call, whose rows have the positions of the keys `placed`, by default their own.

        Padding repeats the last row, in the slots that follow.
        """
        placed = inputs.keys if placed is None else placed
        placed, rows, depths = placed + [0] * (width - len(placed)), np.arange(width), inputs.depths(width)
        uploads = {"depths": depths}
        if min(placed) < 0:
            uploads["offsets"] = np.array([Place.of(key)[:2] for key in placed])
        numbers = {"slot": inputs.slot + rows, "position": np.take(sequence.positions(inputs.slot, placed), depths)}
        tail = digits(np.column_stack([numbers[name] for name in self._feed.numbers]))
        if inputs.embeddings is None and self.leaps and min(inputs.keys) >= 0:
            ids = np.column_stack([np.take(inputs.keys, rows, mode="clip"), tail, np.full(width, len(inputs))])
            self.graphs.run("embed", width, uploads={"ids": ids})
            return uploads
        feed = np.empty((width, self._embedding.columns + tail.shape[1]), np.float32)
        feed[:, self._embedding.columns :] = tail
        embeddings = feed[:, : self._embedding.columns]
        if inputs.embeddings is None:
            self._embed(embeddings, inputs.keys)
        else:
            embeddings[: len(inputs)] = inputs.embeddings
        embeddings[len(inputs) :] = embeddings[len(inputs) - 1]
        return uploads | {"feed": feed, "count": np.array([len(inputs)], np.int32)}

    def _embed(self, target: np.ndarray, keys: list[int]) -> None:
        self._embedding.fill(target, [max(0, key) for key in keys], self._embedding_scale)
        for row, key in enumerate(keys):
            if isinstance(key, Tile):
                target[row] = self.sight.embedding(key)

    def head(self, width: int, routes: dict[str, str], candidates: bool = True) -> list[Scores]:
        buffers = self.graphs.run("head", width, routes=routes)
        chosen, rows = buffers.get("candidates"), partial(self.device.read, buffers["logits"])
        best = finite(self.device.read(chosen)) if chosen and candidates else [None] * width
        logits = cache(rows if candidates else lambda: finite(rows()))
        return [Scores(partial(lambda row: logits()[row], row), self.vocabulary, best[row]) for row in range(width)]

    def can_rewind(self, sequence: Sequence, length: int) -> bool:
        """Caches can be cut anywhere. Recurrent states go back only to the start, or into the latest call."""
        if length == 0 or not sequence.recurrent or (sequence.settled and length == len(sequence)):
            return True
        call = self.latest
        if call is None or call.sequence is not sequence or not sequence.settled:
            return False
        return call.divisible and length > call.inputs.slot

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forgets all but the first `length` tokens, where `can_rewind` allows it."""
        if sequence.recurrent and length:
            if self.latest and length < len(sequence):
                self.latest.commit(length - self.latest.inputs.slot)
            return
        sequence.unsettle(length)
        self.latest = None
        if sequence.recurrent:
            self.graphs.run("reset", 1, sequence, (sequence.side, sequence.side))
        sequence.settle([], sequence.side)

    def restore(self, sequence: Sequence, keys: list[int], kept: int, arrays: dict[str, np.ndarray]) -> None:
        """See `Sequence.restore`."""
        self.latest = None
        sequence.restore(keys, kept, arrays)
