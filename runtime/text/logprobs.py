"""How likely the model found the tokens of its answer."""

from collections import deque
from dataclasses import dataclass


@dataclass(frozen=True)
class Logprob:
    """As the model gave it, before any sampling option or constraint."""

    token: str
    bytes: bytes
    """Unlike `token`, they can hold a part of a character."""
    logprob: float
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at this place, likeliest first."""


class Ledger:
    """Knows which characters each token wrote, and hands it out with the first of them that is part of the answer."""

    def __init__(self) -> None:
        self._entries: deque[tuple[range, Logprob]] = deque()
        self._silent: list[Logprob] = []
        """Tokens whose text is still to come, such as the first bytes of a character."""

    def add(self, logprob: Logprob | None, characters: range) -> None:
        self._silent += [logprob] if logprob else []
        if characters:
            self._entries.extend((characters, each) for each in self._silent)
            self._silent.clear()

    def take(self, characters: range) -> list[Logprob]:
        taken = []
        while self._entries and self._entries[0][0].start < characters.stop:
            written, logprob = self._entries.popleft()
            if written.stop > characters.start:
                taken.append(logprob)
        return taken
