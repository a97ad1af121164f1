"""The two halves of generation: reading a prompt, and one step of the reply."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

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
    while (start := len(sequence)) < len(prompt):
        end = min([len(prompt), *(pause for pause in pauses if pause > start)])
        yield runner.read(sequence, prompt[start : start + runner.span(sequence, end - start)])


def step(
    runner: Runner, sequence: Sequence, token: int, guesses: list[int], sampler: Sampler, stop: Collection[int]
) -> tuple[Call, list[Pick]]:
    """Reads `token` and samples the next, and one more for each guess that this bears out."""
    call = runner.forward(sequence, runner.embed([token, *guesses], len(sequence)))
    picks = []
    for scores, guess in zip(call.all_scores(), [*guesses, None], strict=True):
        picks.append(Pick(sampler.pick(scores), scores))
        if picks[-1].token != guess or guess in stop:
            break
    call.commit(len(picks))
    return call, picks
