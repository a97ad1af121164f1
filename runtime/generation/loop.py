"""The two halves of generation: reading a prompt, and the steps of a reply."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from runtime.bundle.plan import STEPS
from runtime.engine.graphs import Inputs
from runtime.engine.lookahead import Lookahead
from runtime.engine.runner import Call, Runner
from runtime.engine.scores import NotFinite, Scores
from runtime.engine.sequence import Sequence
from runtime.generation.constraint import Constraint
from runtime.generation.sampling import Sampler
from runtime.generation.speculation import Speculator
from runtime.generation.work import Generation

MOST_FORCED = 63
"""In one call. Their log-probabilities would take a row of logits each."""
_ROUND_TRIP = 0.004
"""About the most seconds that a GPU loses between two leaps."""


@dataclass(frozen=True)
class Pick:
    token: int
    scores: Scores
    """What it was sampled from. They hold until the next call."""


def prefill(runner: Runner, sequence: Sequence, prompt: list[int], pauses: Collection[int]) -> Iterator[Call]:
    """Reads what the sequence lacks of `prompt`, and yields each call. One ends at each length in `pauses`."""
    for end in runner.cut(sequence, len(sequence), len(prompt), pauses):
        yield runner.read(sequence, prompt[len(sequence) : end])


def decode(
    runner: Runner,
    call: Call,
    sampler: Sampler,
    speculator: Speculator | None,
    stop: Collection[int],
    end: int,
    report: Generation,
) -> Iterator[Pick]:
    """Yields what follows the prompt's last `call`, without end. No guess reaches past the length `end`."""
    sequence, start, constraint = call.sequence, len(call.sequence), sampler.constraint
    leaps = runner.leaps and sampler.predictable and (not constraint or runner.program.graph("sieve") is not None)
    lookahead = Lookahead(runner, sequence, sampler.plan) if leaps else None
    if speculator:
        speculator.start(sequence.keys, leaps, sampler.leaning)
    scores = call.scores()
    picks: Iterable[Pick] = [Pick(sampler.pick(scores), scores)]
    while True:
        new = []
        for pick in picks:
            new.append(pick.token)
            yield pick
        room = min(end - 1, sequence.capacity_for(len(sequence) + 1)) - len(sequence) - 1
        forced = _worth_reading(runner, sequence, sampler.forced[: min(max(room, 0), MOST_FORCED)])
        guesses = speculator.propose(call, new, 0 if forced else room) if speculator else []
        if forced:
            call, picks = skip(runner, sequence, [new[-1], *forced], sampler)
            continue
        if constraint:
            guesses = constraint.possible(guesses)
        if lookahead and not guesses and not (speculator and speculator.drafting):
            count = min(1 + max(room, 0), _leap_length(runner, len(sequence) - start, constraint))
            call = lookahead.leap(new[-1], count, constraint.mask() if constraint else None)
            if count <= room and _will_leap_on(lookahead.drawn, stop, constraint, speculator):
                lookahead.queue()
            picks = _verify(call, sampler, stop)
            call.commit(count if picks[-1].token in stop else len(picks))  # only a later prompt needs a stop's state
            continue
        call, picks = step(runner, sequence, new[-1], guesses, sampler, stop)
        report.verifications += bool(guesses)
        report.guessed += len(picks) - 1
        if speculator:
            speculator.observe(len(picks) - 1)


def step(
    runner: Runner, sequence: Sequence, token: int, guesses: list[int], sampler: Sampler, stop: Collection[int]
) -> tuple[Call, list[Pick]]:
    """Reads `token` and samples the next, and one more for each guess that this bears out."""
    call = runner.forward(sequence, Inputs([token, *guesses], len(sequence)))
    picks = _verify(call, sampler, stop)
    call.commit(len(picks))
    return call, picks


def skip(runner: Runner, sequence: Sequence, tokens: list[int], sampler: Sampler) -> tuple[Call, Iterator[Pick]]:
    """Reads a token and those that must follow it, and picks the next. Forced picks get their logits only on demand."""
    call = runner.read(sequence, tokens)
    rows = cache(call.all_scores)

    def pick(row: int) -> Pick:
        if sampler.forced:
            scores = Scores(lambda: rows()[row].fetch(), runner.vocabulary)
        else:
            scores = call.scores(sampler.wants_candidates)
        return Pick(sampler.pick(scores), scores)

    return call, map(pick, range(len(tokens)))


def _leap_length(runner: Runner, written: int, constraint: Constraint | None) -> int:
    """What a leap decodes past the end of a reply, or past a draw that a changed mask has spoiled, is lost.

    Draws are taken to stay right for twice as long as the mask has, and a little more in free text. The square root
    balances that loss against the round trips.
    """
    if not constraint:
        return STEPS if written >= STEPS else STEPS // 2
    if constraint.tight and not constraint.steady():
        return 1
    return min(STEPS, 1 + math.ceil(math.sqrt(2 * (2 + constraint.steady()) * _ROUND_TRIP / runner.seconds[1])))


def _will_leap_on(
    drawn: list[int], stop: Collection[int], constraint: Constraint | None, speculator: Speculator | None
) -> bool:
    if any(token in stop for token in drawn) or (constraint and not constraint.leaves_open(drawn)):
        return False
    return not (speculator and speculator.would_guess(drawn))


def _worth_reading(runner: Runner, sequence: Sequence, forced: list[int]) -> list[int]:
    """As many as the next call would take if they were a prompt."""
    start = len(sequence)
    return forced and forced[: next(runner.cut(sequence, start, start + 1 + len(forced))) - start - 1]


def _verify(call: Call, sampler: Sampler, stop: Collection[int]) -> list[Pick]:
    """Samples after each token of a call, for as long as the next one is what was sampled."""
    picks: list[Pick] = []
    rows = call.all_scores(sampler.wants_candidates)
    for scores, guess in zip(rows, [*call.inputs.keys[1:], None], strict=True):
        try:
            picks.append(Pick(sampler.pick(scores), scores))
        except NotFinite:
            if picks:  # The sampler has counted them, so they go out first. The next call meets the fault again.
                break
            raise
        if picks[-1].token != guess or guess in stop:
            break
    return picks
