"""A loaded model at the level of token ids: it checks a request, resumes from a prefix and runs the loop."""

import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import islice
from typing import Any, Literal, TypeVar

import numpy as np

from runtime.bundle.plan import STEPS
from runtime.engine.choice import Engine
from runtime.engine.drafter import Drafter
from runtime.engine.runner import Call
from runtime.engine.scores import Scores
from runtime.engine.sequence import Arrays
from runtime.errors import DeltaportError
from runtime.generation.loop import Pick, prefill, run_ahead, step
from runtime.generation.prefixes import PrefixCache
from runtime.generation.sampling import Processor, RepetitionPenalty, Sampler, Sampling
from runtime.generation.speculation import Speculator
from runtime.providers.errors import device_errors

LOGITS_AT_ONCE = 64
"""Rows in a block of `stream_logits`."""

T = TypeVar("T")


class _Work(Iterator[T]):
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


class Generation(_Work[int]):
    """The tokens of one reply, without its stop token."""

    reused = 0
    """Tokens of the prompt that were not read again."""
    finish: Literal["stop", "length", "context"] | None = None
    scores: Scores | None = None
    """What the latest token was sampled from, until the next one is asked for."""
    verifications = 0
    """Calls that verified guesses."""
    guessed = 0
    """Guesses that those calls accepted."""


class Decoder:
    """It works on one sequence at a time, and is not thread-safe."""

    def __init__(self, engine: Engine, speculate: bool, state_budget: int) -> None:
        self.runner, self.sequence, self.notes = engine.runner, engine.sequence, engine.notes
        device, program = self.runner.device, self.runner.program
        self.provider, self.adapter, self.context = device.provider, device.adapter.name, self.sequence.context
        self.prefixes = PrefixCache(self.runner, self.sequence, state_budget)
        speculates = speculate and program.speculates
        self.drafter = Drafter(self.runner, self.sequence) if speculates and program.graph("draft") else None
        self.speculator = Speculator(self.runner, self.drafter) if speculates else None
        self._manifest, self._origin = device.bundle.manifest, np.frombuffer(program.fingerprint.encode(), np.uint8)
        self._current: _Work[Any] | None = None

    def stream_logits(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        """Float32 logits from an empty state, in blocks of rows."""
        prompt = self._checked(tokens, self.context)

        def blocks() -> Generator[np.ndarray]:
            self._resume([], len(prompt))
            for call in prefill(self.runner, self.sequence, prompt, range(0, len(prompt), LOGITS_AT_ONCE)):
                yield np.stack([scores.fetch() for scores in call.all_scores()])

        work = _Work(blocks())
        self._hand_to(work)
        return work

    def generate(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None,
        stop: Collection[int] = frozenset(),
        marks: Collection[int] = (),
        cancel: threading.Event | None = None,
        presence: Iterable[int] = (),
        processors: Iterable[Processor] = (),
    ) -> Generation:
        """Continues `tokens`. The state is kept at each prefix length in `marks`, for later calls to resume from."""
        prompt = self._checked(tokens, self.context - 1)
        if max_tokens is not None and max_tokens < 0:
            raise DeltaportError(f"max_tokens must be 0 or more, not {max_tokens}")
        room, cancelled = self.context - len(prompt), (cancel or threading.Event()).is_set
        limit = room if max_tokens is None else min(max_tokens, room)
        if sampling.repetition_penalty != 1:
            processors = [
                RepetitionPenalty(sampling.repetition_penalty, self._manifest.table_rows, prompt),
                *processors,
            ]
        sampler = Sampler(sampling, self._manifest.vocabulary, presence, processors)

        def reply() -> Generator[int]:
            generation.reused = self._resume(prompt[:-1], len(prompt))
            for call in prefill(self.runner, self.sequence, prompt, marks):
                if len(self.sequence) in marks:
                    self.prefixes.mark()
                if cancelled():
                    return
                if self.drafter and len(self.sequence) < len(prompt):
                    self.drafter.follow(call, prompt[len(self.sequence)])
            for pick in islice(self._decode(call, sampler, stop, limit, generation), limit):
                if pick.token in stop:
                    generation.finish = "stop"
                    return
                generation.scores = pick.scores
                yield pick.token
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
            arrays = self.prefixes.export(list(tokens))
        return arrays | {"origin": self._origin} if arrays else {}

    def import_state(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Returns False, and changes nothing, if the arrays come from another bundle or another program."""
        return np.array_equal(arrays.get("origin", ()), self._origin) and self.prefixes.adopt(arrays)

    def _resume(self, keys: list[int], needed: int) -> int:
        reused = self.prefixes.resume(keys)
        self.sequence.reserve(needed, shrink=True)
        return reused

    def _decode(
        self, call: Call, sampler: Sampler, stop: Collection[int], limit: int, report: Generation
    ) -> Iterator[Pick]:
        """Yields what follows the prompt's last `call`, without end. No guess reaches past the first `limit`."""
        runner, sequence, start = self.runner, self.sequence, len(self.sequence)
        end = start + limit
        # Quantized kernels round a little differently in wider calls, and which calls are wide depends on the clock.
        repeatable = self._manifest.matrices and sampler.sampling.temperature and sampler.sampling.seed is not None
        leaps = runner.leaps and sampler.predictable
        if speculator := None if repeatable else self.speculator:
            speculator.start(sequence.keys, leaps)
        scores = call.scores()
        picks = [Pick(sampler.pick(scores), scores)]
        while True:
            yield from picks
            new = [pick.token for pick in picks]
            room = min(end - 1, sequence.capacity or end) - len(sequence) - 1
            guesses = speculator.propose(call, new, room) if speculator else []
            if leaps and room > 0 and not guesses and not (speculator and speculator.drafting):
                # What a leap decodes past the end of a reply is lost, so a short reply takes shorter ones.
                count = min(1 + room, STEPS if len(sequence) - start >= STEPS else STEPS // 2)
                call, picks = run_ahead(runner, sequence, new[-1], count, sampler, stop)
                if speculator:
                    speculator.observe_leap(len(picks))
                continue
            call, picks = step(runner, sequence, new[-1], guesses, sampler, stop)
            report.verifications += bool(guesses)
            report.guessed += len(picks) - 1
            if speculator:
                speculator.observe(len(picks) - 1)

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

    def _hand_to(self, work: _Work[Any] | None) -> None:
        previous, self._current = self._current, work
        if previous:
            previous.displace()
