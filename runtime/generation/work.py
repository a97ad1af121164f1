"""The iterators that a decoder's calls return."""

from collections.abc import Generator, Iterator
from typing import Literal, Self

from runtime.engine.scores import Scores
from runtime.generation.turns import Cancel, Line, Turn
from runtime.providers.errors import device_errors


class Work[T](Iterator[T]):
    def __init__(self, steps: Generator[T]) -> None:
        self._steps = steps
        self._turn: Turn[T] | None = None

    def __next__(self) -> T:
        with device_errors():
            return next(self._turn or self._steps)

    def close(self) -> None:
        with device_errors():
            (self._turn or self._steps).close()

    def join(self, line: Line, cancel: Cancel) -> Self:
        """From now on, the line says when it runs."""
        self._turn = line.join(self._steps, cancel)
        return self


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
