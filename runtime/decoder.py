"""Generates tokens: reads what is new in a prompt, then samples, verifying guesses where there are any."""

import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import islice
from time import perf_counter
from typing import Any, Literal, TypeVar

import numpy as np

from runtime.devices import device_errors
from runtime.engine import Arrays, Engine
from runtime.errors import DeltaportError
from runtime.memory import Memory
from runtime.sampling import Sampler, Sampling
from runtime.speculation import Speculator

T = TypeVar("T")


class _Call(Iterator[T]):
    """Work that has the engine to itself until it ends, or until a newer call displaces it."""

    def __init__(self, steps: Generator[T]) -> None:
        self._steps, self._displaced = steps, False

    def __next__(self) -> T:
        if self._displaced:
            raise DeltaportError("a newer call took over the model, which works on one sequence at a time")
        with device_errors():
            return next(self._steps)

    def close(self) -> None:
        with device_errors():
            self._steps.close()

    def displace(self) -> None:
        self._displaced = getgeneratorstate(self._steps) != GEN_CLOSED
        self.close()


class Generation(_Call[int]):
    """The tokens of one reply, without its stop token."""

    reused = 0
    """Tokens of the prompt that were not read again."""
    finish: Literal["stop", "length", "context"] | None = None
    verifications = 0
    """Calls that verified guesses."""
    guessed = 0
    """Guesses that those calls accepted."""


class Decoder:
    """A loaded model at the level of token ids. It works on one sequence at a time, and is not thread-safe."""

    def __init__(self, engine: Engine, notes: list[str], speculate: bool, state_budget: int) -> None:
        self.engine, self.notes, self.memory = engine, notes, Memory(engine, state_budget)
        self.provider, self.adapter, self.context = engine.device.provider, engine.device.name, engine.context
        self.speculator = Speculator(engine) if speculate and engine.program.speculates else None
        self._manifest = engine.device.bundle.manifest
        self._current: _Call[Any] | None = None

    def stream_logits(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Float32 logits from an empty state, in blocks of rows."""
        prompt = self._checked(tokens, self.context)

        def blocks() -> Generator[np.ndarray]:
            self.memory.resume(prompt[:1])
            for _ in self._read(prompt, (), widest=64):
                yield np.stack([scores.fetch() for scores in self.engine.all_scores()])

        call = _Call(blocks())
        self._hand_to(call)
        return call

    def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None,
        stop: Collection[int] = frozenset(),
        marks: Collection[int] = (),
        cancel: threading.Event | None = None,
        presence: Iterable[int] = (),
    ) -> Generation:
        """Continues `tokens`. The state is kept at each prefix length in `marks`, for later calls to resume from."""
        prompt = self._checked(tokens, self.context - 1)
        if max_tokens is not None and max_tokens < 0:
            raise DeltaportError(f"max_tokens must be 0 or more, not {max_tokens}")
        room, cancelled = self.context - len(prompt), (cancel or threading.Event()).is_set
        limit = room if max_tokens is None else min(max_tokens, room)
        sampler = Sampler(sampling, self._manifest.vocabulary, presence)
        # Quantized kernels round a little differently in wider calls, and which calls are wide depends on the clock.
        repeatable = self._manifest.matrices and sampling.temperature and sampling.seed is not None
        speculator = None if repeatable else self.speculator

        def reply() -> Generator[int]:
            generation.reused = self.memory.resume(prompt)
            for start in self._read(prompt, marks):
                unseen = prompt[start + 1 : len(self.memory.tokens) + 1]
                if cancelled():
                    return
                if self.speculator and self.engine.can_draft and len(self.memory.tokens) < len(prompt):
                    self.engine.follow(unseen)
            with closing(self._decode(sampler, speculator, unseen, limit, generation)) as tokens:
                for token in islice(tokens, limit):
                    if token in stop:
                        generation.finish = "stop"
                        return
                    yield token
                    if cancelled():
                        return
            generation.finish = "length" if limit == max_tokens else "context"

        generation = Generation(reply())
        self._hand_to(generation)
        return generation

    def export_state(self, tokens: Sequence[int]) -> Arrays:
        """Arrays with which `import_state` lets a later process resume within `tokens`. May be empty."""
        self._hand_to(None)
        with device_errors():
            arrays = self.memory.export(tokens)
        return arrays | {"origin": self._origin} if arrays else {}

    def import_state(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Returns False, and changes nothing, if the arrays come from another bundle or another kind of program."""
        return np.array_equal(arrays.get("origin", ()), self._origin) and self.memory.adopt(arrays)

    @property
    def _origin(self) -> np.ndarray:
        return np.frombuffer(self._manifest.fingerprint.encode(), np.uint8)

    def _checked(self, tokens: Sequence[int], limit: int) -> list[int]:
        ids = np.asarray(tokens)
        if not ids.size:
            raise DeltaportError("the prompt is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise DeltaportError("token ids must be a flat sequence of integers")
        if len(outside := ids[(ids < 0) | (ids >= self._manifest.table_rows)]):
            raise DeltaportError(f"token id {outside[0]} is outside the range 0 to {self._manifest.table_rows - 1}")
        if len(ids) > limit:
            raise DeltaportError(
                f"the prompt has {len(ids):,} tokens, too many for a context of {self.context:,}. "
                "Shorten it, or load the model with a larger context"
            )
        return ids.tolist()

    def _hand_to(self, call: _Call[Any] | None) -> None:
        previous, self._current = self._current, call
        if previous:
            previous.displace()

    def _read(self, prompt: list[int], marks: Collection[int], widest: int | None = None) -> Iterator[int]:
        """Reads the rest of the prompt, and after each call yields the position at which it began."""
        memory = self.memory
        while (start := len(memory.tokens)) < len(prompt):
            end = min([mark for mark in marks if mark > start] + [len(prompt), start + (widest or len(prompt))])
            tokens = prompt[start : start + self.engine.span(end - start)]
            memory.settled = False
            self.engine.read(tokens, start)
            memory.tokens += tokens
            memory.settled = True
            if len(memory.tokens) in marks:
                memory.mark()
            yield start

    def _decode(
        self, sampler: Sampler, speculator: Speculator | None, unseen: list[int], limit: int, report: Generation
    ) -> Generator[int]:
        """Yields tokens without end. When it is closed, the state holds all but the last that it yielded."""
        engine, memory = self.engine, self.memory
        end = len(memory.tokens) + limit
        if speculator:
            speculator.start(memory.tokens)
        new = [sampler.pick(engine.scores())]
        yield new[0]
        while True:
            position, began = len(memory.tokens), perf_counter()
            room = min(end - 1, engine.capacity or end) - position - 1
            guesses = speculator.propose(unseen + new, new, room) if speculator else []
            tokens, unseen, new, guessed = [new[-1], *guesses], [], [], perf_counter()
            memory.settled = False
            engine.try_out(tokens, position)
            rows = engine.all_scores()
            seconds = perf_counter() - guessed
            report.verifications += bool(guesses)
            try:
                for scores, guess in zip(rows, [*guesses, None], strict=True):
                    new.append(sampler.pick(scores))
                    yield new[-1]
                    if new[-1] != guess:
                        break
                    report.guessed += 1
            finally:
                kept, before = max(len(new), 1), perf_counter()
                engine.keep(kept)
                memory.tokens += tokens[:kept]
                memory.settled = True
            if speculator:
                speculator.observe(kept - 1, guessed - began, seconds + perf_counter() - before)
