"""Runs a model over a sequence, one call at a time."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from runtime.bundle import Program
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.bundle.weights import Embedding
from runtime.engine.graphs import Graphs, Inputs, Wiring
from runtime.engine.scores import Scores
from runtime.engine.sequence import Sequence
from runtime.providers.device import Device


@dataclass(frozen=True, eq=False)
class Call:
    """The results of `Runner.forward`, which hold until the next one."""

    runner: "Runner"
    sequence: Sequence
    inputs: Inputs
    width: int
    sides: tuple[int, int]

    @property
    def hidden(self) -> str | None:
        """Where its hidden states lie, for a `Wiring`."""
        return "last" if self.width == 1 else None

    @property
    def divisible(self) -> bool:
        """Whether `commit` can keep fewer tokens than the call read."""
        return self.runner.program.speculates and self.width <= VERIFY_WIDTH

    def scores(self) -> Scores:
        """What follows the last token."""
        return self.runner.head(1, "last")[0]

    def all_scores(self) -> list[Scores]:
        """What follows each token."""
        return self.runner.head(self.width, self.hidden)[: len(self.inputs)]

    def commit(self, count: int) -> None:
        """Advances the sequence over the first `count` tokens. It may be called again, with fewer."""
        program, partly = self.runner.program, count < len(self.inputs)
        assert count > 0
        assert self.divisible or not partly
        self.sequence.unsettle(self.inputs.slot)
        if (partly or program.padded) and program.graph("commit", self.width):  # a padded body leaves only a tape
            wiring, counted = Wiring(self.sides), np.array([count], np.int32)
            self.runner.graphs.run("commit", self.width, self.sequence, wiring, count=counted)
        self.sequence.settle(self.inputs.keys[:count], self.sides[1])


class Runner:
    def __init__(self, device: Device, program: Program, widths: tuple[int, ...] | None = None) -> None:
        """`widths` are those of the program that calls may have. By default, all."""
        self.device, self.program, self.widths = device, program, widths or program.widths
        self.graphs = Graphs(device, program)
        self._embedding, self._vocabulary = Embedding(device.bundle), device.bundle.manifest.vocabulary
        self._overwrites = all(state.in_place for state in program.states.values())
        """Whether a single token, which is never taken back, stays on its side. That spares the CPU a copy."""
        self._latest: Call | None = None

    def start(self, context: int) -> Sequence:
        return Sequence(self.device, self.program, context)

    def embed(self, tokens: list[int], slot: int) -> Inputs:
        return Inputs(tokens, self._embedding.rows(tokens), slot, np.arange(slot, slot + len(tokens)))

    def span(self, sequence: Sequence, tokens: int) -> int:
        """How many of `tokens` the next call should read: the narrowest graph that two calls would do with."""
        room = sequence.context + sequence.spare - len(sequence)
        widths = [width for width in self.widths if width <= room or not self.program.padded]
        return min(tokens, next((width for width in widths if width > 1 and tokens <= 2 * width), widths[-1]))

    def width_for(self, tokens: int) -> int:
        return next(width for width in self.widths if width >= tokens) if self.program.padded else tokens

    def forward(self, sequence: Sequence, inputs: Inputs, width: int | None = None) -> Call:
        """Computes the hidden states of `inputs`, which follow the sequence. `commit` must come next."""
        assert sequence.settled
        assert inputs.slot == len(sequence)
        width = width or self.width_for(len(inputs))
        uploads = self.graphs.uploads(inputs, width)
        if self._latest and min(self._latest.width, width) > VERIFY_WIDTH:
            self.device.read(self.graphs.rows["last"])  # or a GPU would queue a whole prompt, past any cancellation
        sequence.reserve(len(sequence) + max(len(inputs), width - sequence.spare))
        sides = sequence.side, sequence.side if width == 1 and self._overwrites else 1 - sequence.side
        self._latest = Call(self, sequence, inputs, width, sides)
        sequence.unsettle(len(sequence))
        self.graphs.run("body", width, sequence, Wiring(sides), **uploads)
        return self._latest

    def read(self, sequence: Sequence, tokens: list[int]) -> Call:
        """Advances the sequence over tokens that fit one call."""
        call = self.forward(sequence, self.embed(tokens, len(sequence)))
        call.commit(len(tokens))
        return call

    def head(self, width: int, hidden: str | None) -> list[Scores]:
        buffers = self.graphs.run("head", width, None, Wiring(hidden=hidden))
        logits = cache(partial(self.device.read, buffers["logits"]))
        best = self.device.read(buffers["candidates"]) if "candidates" in buffers else [None] * width
        return [Scores(partial(lambda row: logits()[row], row), self._vocabulary, best[row]) for row in range(width)]

    def can_rewind(self, sequence: Sequence, length: int) -> bool:
        """Caches can be cut anywhere. Recurrent states go back only to the start, or into the latest call."""
        if length == 0 or not sequence.recurrent or (sequence.settled and length == len(sequence)):
            return True
        call = self._latest
        if call is None or call.sequence is not sequence or not sequence.settled:
            return False
        return call.divisible and length > call.inputs.slot

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forgets all but the first `length` tokens, where `can_rewind` allows it."""
        if sequence.recurrent and length:
            if self._latest and length < len(sequence):
                self._latest.commit(length - self._latest.inputs.slot)
            return
        sequence.unsettle(length)
        self._latest = None
        if sequence.recurrent:
            self.graphs.run("reset", 1, sequence, Wiring((sequence.side, sequence.side)))
        sequence.settle([], sequence.side)

    def restore(self, sequence: Sequence, keys: list[int], kept: int, arrays: dict[str, np.ndarray]) -> None:
        """See `Sequence.restore`."""
        self._latest = None
        sequence.restore(keys, kept, arrays)
