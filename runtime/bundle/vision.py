"""What a bundle says of its vision tower, and how a picture stands in a prompt."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from runtime.bundle.record import Record

TOWER, BLOCKS = "vision.", "vision.blocks."
"""The names of the tower's tensors start with the first. Its graphs name those of block 0, and serve every block."""
MOST_TOKENS = 4096
"""Of one picture. A key has room for so many rows and columns."""


class Vision(Record):
    depth: PositiveInt
    patch: PositiveInt
    """The side of a patch, in pixels."""
    merge: PositiveInt
    """The side of a token, in patches."""
    tokens: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]
    """Those that stand before a picture, for it, and after it."""
    least_pixels: PositiveInt
    most_pixels: PositiveInt
    resample: Literal[0, 1, 2, 3, 4, 5]
    """Pillow's number of the filter."""
    scale: tuple[float, float, float]
    shift: tuple[float, float, float]
    """The tower reads each colour's byte times its `scale`, plus this."""


@dataclass(frozen=True)
class View:
    """A picture at the size at which the model sees it."""

    digest: bytes
    rows: int
    columns: int
    """In tokens."""
    pixels: Callable[[], np.ndarray]
    """Gives uint8 (height, width, 3)."""

    @property
    def identity(self) -> bytes:
        return b"%d %d %b" % (self.rows, self.columns, self.digest)

    def keys(self) -> list[int]:
        """What stands for it among a prompt's tokens."""
        count = self.rows * self.columns
        hashes = np.frombuffer(hashlib.shake_256(self.identity).digest(4 * count), "<u4").tolist()
        return [Tile(self, index, hashed) for index, hashed in enumerate(hashes)]


class Tile(int):
    """The key of one of a picture's tokens: a negative number, which holds its `Place` and its own hash of the picture.

    So whatever compares prompts tells pictures apart, and a state that was saved knows its positions.
    """

    view: View
    index: int

    def __new__(cls, view: View, index: int, hashed: int) -> Self:
        row, column = divmod(index, view.columns)
        last = index + 1 == view.rows * view.columns
        key = super().__new__(cls, ~(((2 * hashed + last) * MOST_TOKENS + row) * MOST_TOKENS + column))
        key.view, key.index = view, index
        return key


class Place(NamedTuple):
    """All tokens of a picture have one position. Some rotary channels add a token's row to it, and some its column."""

    row: int = 0
    column: int = 0
    advance: int = 1
    """From its position to that of the next token."""

    @classmethod
    def of(cls, key: int) -> Self:
        if key >= 0:
            return cls()
        rest, column = divmod(~key, MOST_TOKENS)
        rest, row = divmod(rest, MOST_TOKENS)
        return cls(row, column, rest % 2 * (1 + max(row, column)))


def views(keys: Iterable[int]) -> list[View]:
    return list({key.view: None for key in keys if isinstance(key, Tile)})
