"""The two halves of generation: reading a prompt, and the steps of a reply."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from runtime.bundle.plan import STEPS
from runtime.engine.lookahead import Lookahead
from runtime.engine.runner import Call, Runner
from runtime.engine.scores import NotFinite, Scores
from runtime.engine.sequence import Sequence
from runtime.generation.constraint import Constraint
from runtime.generation.guesses import Guesses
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
    reply: list[int] = []
    while True:
        for pick in picks:
            reply.append(pick.token)
            yield pick
        unread, length = reply[len(sequence) - start :], start + len(reply)
        room = max(0, min(end - 1, sequence.capacity_for(length)) - length)
        forced = _worth_reading(runner, sequence, length, sampler.forced[: min(room, MOST_FORCED)])
        guesses = speculator.propose(call, reply, len(unread), 0 if forced else room) if speculator else Guesses()
        if forced:
            call, picks = skip(runner, sequence, unread, forced, sampler)
            continue
        if constraint:
            guesses = guesses.first(len(constraint.possible(guesses.chain)))
        if lookahead and not guesses.chain and not (speculator and speculator.drafting):
            [token], count = unread, min(1 + room, _leap_length(runner, len(sequence) - start, constraint))
            call = lookahead.leap(token, count, constraint.mask() if constraint else None)
            if count <= room and _will_leap_on(lookahead.drawn, stop, constraint, speculator):
                lookahead.queue()
            picks, _ = _verify(call, 0, sampler, stop)
            call.commit(count if picks[-1].token in stop else len(picks))  # only a later prompt needs a stop's state
            continue
        call, picks = step(runner, sequence, unread, guesses, sampler, stop)
        report.verifications += bool(guesses.chain)
        report.guessed += len(picks) - 1
        if speculator:
            speculator.observe([pick.token for pick in picks[:-1]])


def step(
    runner: Runner, sequence: Sequence, unread: list[int], guesses: Guesses, sampler: Sampler, stop: Collection[int]
) -> tuple[Call, list[Pick]]:
    """Reads the `unread` tokens and samples the next, and one more for each guess that this bears out.

    A right leaf lies in the wrong row of the caches, so it stays unread.
    """
    call = runner.forward(sequence, guesses.after(unread, len(sequence)))
    picks, row = _verify(call, len(unread) - 1, sampler, stop)
    call.commit(len(unread) + len(picks) - 1 - (row >= call.inputs.chain))
    return call, picks


def skip(
    runner: Runner, sequence: Sequence, unread: list[int], forced: list[int], sampler: Sampler
) -> tuple[Call, Iterator[Pick]]:
    """Reads tokens and those that must follow them, and picks the next. Forced picks get logits only on demand."""
    call = runner.read(sequence, unread + forced)
    rows = cache(call.all_scores)

    def pick(row: int) -> Pick:
        if sampler.forced:
            scores = Scores(lambda: rows()[row].fetch(), runner.vocabulary)
        else:
            scores = call.scores(sampler.wants_candidates)
        return Pick(sampler.pick(scores), scores)

    return call, map(pick, range(len(unread) - 1, len(call.inputs)))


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


def _worth_reading(runner: Runner, sequence: Sequence, length: int, forced: list[int]) -> list[int]:
    """As many as the next call would take after a text's `length`, if they were a prompt."""
    return forced and forced[: max(0, next(runner.cut(sequence, len(sequence), length + len(forced))) - length)]


def _verify(call: Call, row: int, sampler: Sampler, stop: Collection[int]) -> tuple[list[Pick], int]:
    """Samples from a row on, for as long as the call has read what was sampled. Also gives the last pick's row."""
    rows = call.all_scores(sampler.wants_candidates)
    picks = [Pick(sampler.pick(rows[row]), rows[row])]
    # The sampler has counted these, so they go out before a fault. The next call meets that again.
    with suppress(NotFinite):
        while picks[-1].token not in stop and (following := call.inputs.after(row, picks[-1].token)):
            picks.append(Pick(sampler.pick(rows[following]), rows[following]))
            row = following
    return picks, row
