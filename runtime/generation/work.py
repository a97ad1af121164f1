"""Iterators that have the engine to themselves, until they end or a newer call displaces them."""

from collections.abc import Generator, Iterator
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Literal, TypeVar

from runtime.engine.scores import Scores
from runtime.errors import DeltaportError
from runtime.providers.errors import device_errors

T = TypeVar("T")


class Work(Iterator[T]):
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


class Generation(Work[int]):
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
