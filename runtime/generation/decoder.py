"""A loaded model at the level of token ids: it checks a request, resumes from a prefix and runs the loop."""

import logging
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from runtime.bundle.vision import Tile, views
from runtime.engine.choice import Engine, in_float32
from runtime.engine.drafter import Drafter
from runtime.engine.runner import Call
from runtime.engine.scores import NotFinite
from runtime.engine.sequence import Arrays
from runtime.errors import DeltaportError, PromptTooLong
from runtime.generation.loop import decode, prefill
from runtime.generation.prefixes import PrefixCache
from runtime.generation.sampling import Processor, RepetitionPenalty, Sampler, Sampling
from runtime.generation.speculation import Speculator
from runtime.generation.work import Generation, Work
from runtime.providers.errors import device_errors

logger = logging.getLogger(__name__)

LOGITS_AT_ONCE = 64
"""Rows in a block of `stream_logits`."""
LONGEST_ASIDE = 4096


class Decoder:
    """A call touches the device only as it is read. Once another has been, it must not be read on: see `Line`."""

    def __init__(self, engine: Engine, speculate: bool, state_budget: int) -> None:
        self.runner, self.sequence, self.notes = engine.runner, engine.sequence, engine.notes
        device, program = self.runner.device, self.runner.program
        self.provider, self.adapter, self.context = device.provider, device.adapter.name, self.sequence.context
        self.prefixes = PrefixCache(self.runner, self.sequence, state_budget)
        speculates = speculate and program.speculates
        self.drafter = Drafter(self.runner, self.sequence) if speculates and program.graph("draft") else None
        self.speculator = Speculator(self.runner, self.drafter, engine.costs) if speculates else None
        self._manifest, self._origin = device.bundle.manifest, np.frombuffer(program.fingerprint.encode(), np.uint8)
        self._engine = engine
        device.free_after(self, engine)
        self._cuts: list[int] | None = None
        """Those of the latest prompt, if its reply is repeatable."""

    def stream_logits(self, tokens: Sequence[int]) -> Work[np.ndarray]:
        """Float32 logits from an empty state, in blocks of rows."""
        prompt, done = self._checked(tokens, self.context), 0

        def blocks(decoder: Decoder) -> Iterator[np.ndarray]:
            nonlocal done
            decoder._resume([], len(prompt))
            decoder.runner.sight.look(views(prompt))
            pauses = [done, *range(0, len(prompt), LOGITS_AT_ONCE)]
            for call in prefill(decoder.runner, decoder.sequence, prompt, pauses):
                if len(decoder.sequence) > done:
                    yield np.stack([scores.fetch() for scores in call.all_scores()])
                    done = len(decoder.sequence)

        return Work(self._serve(prompt, blocks))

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
        cuts: Collection[int] | None = None,
    ) -> Generation:
        """Continues `tokens`. The state is kept at each prefix length in `marks`, for later calls to resume from.

        Where calls end changes their rounding. So for a repeatable reply they end at `cuts`, which by default are the
        marks, and it resumes only from a state that was reached through the same ones.
        """
        text = self._checked(tokens, self.context - 1)
        if max_tokens is not None and max_tokens < 0:
            raise DeltaportError(f"max_tokens must be 0 or more, not {max_tokens}")
        start, cancelled = len(text), (cancel or threading.Event()).is_set
        end = self.context if max_tokens is None else min(start + max_tokens, self.context)
        if sampling.repetition_penalty != 1:
            said = [token for token in text if token >= 0]
            processors = [RepetitionPenalty(sampling.repetition_penalty, self._manifest.table_rows, said), *processors]
        sampler = Sampler(sampling, self._manifest.vocabulary, presence, processors)

        pauses = (marks if cuts is None else cuts) if sampling.repeatable else None

        def reply(decoder: Decoder) -> Iterator[int]:
            if (call := decoder._read(text, marks, pauses, cancelled, generation)) is None:
                return
            picks = decode(decoder.runner, call, sampler, decoder.speculator, stop, end, generation)
            for pick in islice(picks, end - len(text)):
                if pick.token in stop:
                    generation.finish = "stop"
                    return
                generation.scores = pick.scores
                text.append(pick.token)
                yield pick.token
                if cancelled():
                    return
            generation.finish = "length" if end - start == max_tokens else "context"

        generation = Generation(self._serve(text, reply))
        return generation

    def export_state(self, tokens: Sequence[int]) -> Arrays:
        """Arrays with which `import_state` lets a later process resume within `tokens`. May be empty."""
        with device_errors():
            seat = self._seat(keys := list(tokens))
            arrays = seat.prefixes.export(keys, seat._cuts)
        return arrays | {"origin": self._origin, "drafted": np.array(self.drafter is not None)} if arrays else {}

    def import_state(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Returns False, and changes nothing, if the arrays come from another bundle or another program."""
        if self.drafter and not np.all(arrays.get("drafted", False)):  # it would guess otherwise than from a cold start
            arrays = {name: array for name, array in arrays.items() if name != "cuts"}
        return np.array_equal(arrays.get("origin", ()), self._origin) and self.prefixes.adopt(arrays)

    def _serve[T](self, prompt: list[int], work: Callable[[Decoder], Iterator[T]]) -> Generator[T]:
        yield from self._seat(prompt)._in_range(work)

    def _seat(self, prompt: list[int]) -> Decoder:
        """A short request of its own, such as for a chat's title, leaves a long history where it is on the device."""
        is_aside = len(prompt) <= LONGEST_ASIDE and len(self.sequence) > max(LONGEST_ASIDE // 2, 2 * len(prompt))
        if is_aside and self.runner.program.caches and 2 * self.prefixes.known(prompt)[0] < len(prompt):
            return self._aside
        return self

    @cached_property
    def _aside(self) -> Decoder:
        engine = replace(self._engine, sequence=self.runner.start(self.context))
        self.prefixes.budget -= (budget := self.prefixes.budget // 4)
        return Decoder(engine, self.speculator is not None, budget)

    def _in_range[T](self, work: Callable[[Decoder], Iterator[T]]) -> Generator[T]:
        """If the model's activations overflow float16, `work` is called again, to go on in float32."""
        try:
            yield from work(self)
        except NotFinite:
            self.prefixes.discard()
            if self._float32 is None:
                raise
            yield from self._float32._in_range(work)

    @cached_property
    def _float32(self) -> Decoder | None:
        if (engine := in_float32(self.runner, self.context)) is None:
            return None
        self.notes.append("Some text takes this model past the range of float16. Slower float32 graphs read that text.")
        logger.warning(self.notes[-1])
        return Decoder(engine, False, self.prefixes.budget)

    def _resume(self, keys: list[int], needed: int, cuts: list[int] | None = None, marks: Collection[int] = ()) -> int:
        reused = self.prefixes.resume(keys, cuts, marks)
        if cuts is not None and self.runner.program.attends_whole_caches:  # their size then shapes the rounding, too
            self.sequence.reserve(next(end for end in (*cuts, needed) if end > reused), slack=1)
        else:  # as it does in the graph `deep`
            self.sequence.reserve(needed, slack=1 if cuts is not None and self.runner.program.graph("deep") else 3)
        return reused

    def _read(
        self,
        prompt: list[int],
        marks: Collection[int],
        pauses: Collection[int] | None,
        cancelled: Callable[[], bool],
        report: Generation,
    ) -> Call | None:
        """Returns the call that read the last token, unless it is cancelled. `pauses` make that repeatable."""
        runner, sequence, self._cuts = self.runner, self.sequence, None
        if pauses is not None:
            self._cuts = cuts = list(runner.cut(sequence, 0, len(prompt), pauses))[:-1]
            marks = {max((cut for cut in cuts if cut <= mark), default=0) for mark in (*marks, len(prompt))}
        report.reused = self._resume(prompt[:-1], len(prompt), self._cuts, marks)
        if not runner.sight.look(views(prompt[report.reused :]), cancelled):
            return None
        for call in prefill(runner, sequence, prompt, marks if pauses is None else pauses):
            if len(sequence) < len(prompt):
                if self.drafter:  # not with the true next token, as another prompt may resume here with its own
                    self.drafter.read(call, sequence.keys[-1])
                sequence.cut(call.inputs.slot)
            if len(sequence) in marks:
                self.prefixes.mark()
            if cancelled():
                return None
        return call

    def _checked(self, tokens: Sequence[int], limit: int) -> list[int]:
        ids = np.asarray(tokens)
        if not ids.size:
            raise DeltaportError("the prompt is empty")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise DeltaportError("token ids must be a flat sequence of integers")
        keys = [key if isinstance(key, Tile) else token for key, token in zip(tokens, ids.tolist(), strict=True)]
        suspects = np.flatnonzero((ids < 0) | (ids >= self._manifest.table_rows)).tolist()
        if outside := [keys[at] for at in suspects if not isinstance(keys[at], Tile)]:
            raise DeltaportError(f"token id {outside[0]} is outside the range 0 to {self._manifest.table_rows - 1}")
        if len(ids) > limit:
            raise PromptTooLong(f"{len(ids):,}", self.context, self._manifest.max_context)
        return keys
