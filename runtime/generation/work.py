"""Iterators that have the engine to themselves, until they end or a newer call displaces them."""

from collections.abc import Generator, Iterator
from inspect import GEN_CLOSED, getgeneratorstate
from typing import Literal, TypeVar

from runtime.engine.scores import Scores
from runtime.errors import DeltaportError
from runtime.generation.turns import DISPLACED, Cancel, Line, Turn
from runtime.providers.errors import device_errors

T = TypeVar("T")


class Work(Iterator[T]):
    def __init__(self, steps: Generator[T]) -> None:
        self._steps, self._displaced = steps, False
        self._turn: Turn[T] | None = None
        self.in_line = False
        """A `Line` says when it runs and ends, so a newer call need not displace it."""

    def __next__(self) -> T:
        if self._displaced:
            raise DeltaportError(DISPLACED)
        with device_errors():
            return next(self._turn or self._steps)

    def close(self) -> None:
        with device_errors():
            (self._turn or self._steps).close()

    def displace(self) -> None:
        if not self.in_line:
            self._displaced = getgeneratorstate(self._steps) != GEN_CLOSED
            self.close()

    def join(self, line: Line, cancel: Cancel) -> None:
        self._turn, self.in_line = line.join(self._steps, cancel), True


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

    def __next__(self) -> int:
        self.scores = None  # they hold on to the device
        return super().__next__()
