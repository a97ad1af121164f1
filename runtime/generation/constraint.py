"""Holds a reply to a grammar."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from runtime.errors import DeltaportError

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Landmarks:
    """Tokens that a constraint knows by themselves."""

    stop: Collection[int]
    prose: list[int]
    """Where a grammar allows these, it is taken to allow nearly anything."""
    numerals: Mapping[int, bytes]
    """Those that can be a part of a number."""
    closers: Collection[int]
    """Those that can follow one."""


class Constraint:
    """A processor of logits. Asking about a few tokens takes microseconds, and asking about all can take longer."""

    only_lowers = True

    def __init__(self, matcher: LLMatcher, landmarks: Landmarks) -> None:
        self._matcher, self._landmarks = matcher, landmarks
        self.forced: list[int] = []
        """The tokens that must come next."""
        self.tight = False
        """Whether so few tokens may come next that a GPU's candidates would seldom hold enough of them."""
        self._mask: np.ndarray | None = None
        self._bits, self._unpacked, self._steady = b"", np.zeros(0, bool), 0
        self._number = b""
        """The numerals that the text ends with."""
        self._look_ahead()

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        if self._mask is None and isinstance(ids, np.ndarray):
            return np.where(list(map(self._allows, ids.tolist())), logits, -np.inf)
        return np.where(self.mask()[ids], logits, -np.inf)

    def accept(self, token: int) -> None:
        numeral, self._mask = self._landmarks.numerals.get(token), None
        self._number = self._number + numeral if numeral else b""
        if token not in self._landmarks.stop:
            self._matcher.consume_token(token)
            self._look_ahead()

    def mask(self) -> np.ndarray:
        """For each token, whether it may come next. While that stays the same, so does the array, as a rule."""
        if self._mask is None:
            bits = self._matcher.compute_bitmask()
            self._check()
            self._steady += 1
            if bits != self._bits:
                self._bits, self._steady = bits, 0
                self._unpacked = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(bool)
            self._mask = self._unpacked
            numerals = self._landmarks.numerals if self._number else ()
            if overflowing := [token for token in numerals if self._mask[token] and self._overflows(token)]:
                self._mask = self._mask.copy()
                self._mask[overflowing] = False
        return self._mask

    def exceeds(self, earlier: np.ndarray) -> bool:
        """Whether a token may come next that an earlier mask forbade."""
        return self.mask() is not earlier and bool((self.mask() > earlier).any())

    def steady(self) -> int:
        """For how many tokens the mask has been what it is now."""
        self.mask()
        return self._steady

    def leaves_open(self, tokens: list[int]) -> bool:
        """Whether these tokens may come next, and no others would have to follow them."""
        taken = self._matcher.try_consume_tokens(tokens)
        is_open = taken == len(tokens) and not self._matcher.compute_ff_tokens()
        self._matcher.rollback(taken)
        return is_open

    def possible(self, guesses: list[int]) -> list[int]:
        """Those before the first that the grammar forbids."""
        return guesses[: self._matcher.validate_tokens(guesses)]

    def _allows(self, token: int) -> bool:
        if self.forced:
            return token == self.forced[0]
        if token in self._landmarks.stop:
            return self._matcher.is_accepting()
        return self._continues([token]) and not (self._number and self._overflows(token))

    def _continues(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def _overflows(self, token: int) -> bool:
        """JSON's grammar allows 1e999, and 0.99999999999999999 below 1. A float holds neither, but a string can."""
        try:
            number = (self._number + self._landmarks.numerals[token]).decode()
            if number.strip(" -").isdigit() or Decimal(repr(float(number))) == Decimal(number):
                return False
        except KeyError, ValueError, ArithmeticError:
            return False
        in_text = self._continues([token, self._landmarks.prose[0]])
        return not in_text and any(self._continues([token, closer]) for closer in self._landmarks.closers)

    def _look_ahead(self) -> None:
        self.forced = self.forced[1:] or self._matcher.compute_ff_tokens()
        self.tight = not self.forced and not self._continues(self._landmarks.prose)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise DeltaportError(f"the schema cannot be enforced any further ({reason}). Simplify it")
