"""The two halves of generation: reading a prompt, and one step of the reply."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from runtime.engine.graphs import Inputs
from runtime.engine.lookahead import leap
from runtime.engine.runner import Call, Runner
from runtime.engine.scores import Scores
from runtime.engine.sequence import Sequence
from runtime.generation.sampling import Sampler


@dataclass(frozen=True)
class Pick:
    token: int
    scores: Scores
    """What it was sampled from. They hold until the next call."""


def prefill(runner: Runner, sequence: Sequence, prompt: list[int], pauses: Collection[int]) -> Iterator[Call]:
    """Reads what the sequence lacks of `prompt`, and yields each call. One ends at each length in `pauses`."""
    for end in runner.cut(sequence, len(sequence), len(prompt), pauses):
        yield runner.read(sequence, prompt[len(sequence) : end])


def step(
    runner: Runner, sequence: Sequence, token: int, guesses: list[int], sampler: Sampler, stop: Collection[int]
) -> tuple[Call, list[Pick]]:
    """Reads `token` and samples the next, and one more for each guess that this bears out."""
    call = runner.forward(sequence, Inputs([token, *guesses], len(sequence)))
    picks = _verify(call, sampler, stop)
    call.commit(len(picks))
    return call, picks


def run_ahead(
    runner: Runner, sequence: Sequence, token: int, count: int, sampler: Sampler, stop: Collection[int]
) -> tuple[Call, list[Pick]]:
    """Like `count` steps without guesses. The device draws each token too, and goes on without waiting for ours."""
    call = leap(runner, sequence, token, count, sampler.plan(count))
    picks = _verify(call, sampler, stop)
    call.commit(count if picks[-1].token in stop else len(picks))  # after a stop, only a later prompt needs the state
    return call, picks


def _verify(call: Call, sampler: Sampler, stop: Collection[int]) -> list[Pick]:
    """Samples after each token of a call, for as long as the next one is what was sampled."""
    picks = []
    for scores, guess in zip(call.all_scores(), [*call.inputs.keys[1:], None], strict=True):
        picks.append(Pick(sampler.pick(scores), scores))
        if picks[-1].token != guess or guess in stop:
            break
    return picks
