"""What each input and output of a graph is. The exporter writes these, and the runtime binds buffers by them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from runtime.bundle.record import Record

VERIFY_WIDTH = 16
"""The most tokens that one call can verify and partly take back."""
CANDIDATES = 128
"""How many of the best logits a GPU's head graph picks from each row."""
BANNED = -30000.0
"""What the graph `sieve` adds to the logits of forbidden tokens. A shader need not keep an infinity."""
COMMON_TOKENS = 2**15
"""How many rows of the head a graph scores for a guess."""
DEEP_RUNS = 128
"""The graph `deep` cuts a cache into this many runs, each of a multiple of four rows."""
DIGIT_BASE = 2048
"""A number is fed as two digits in this base, which float16 holds exactly, so that one upload carries a call."""
SLAB, EXPERT_SLAB = 2**25, 2**27
"""The most weights in a product that DirectML unpacks into scratch memory, and in a GPU's copy of some experts."""


class Weight(Record):
    """A stored tensor from `first_row` on, in the type and with as many rows as the graph declares."""

    kind: Literal["weight"] = "weight"
    tensor: str
    first_row: NonNegativeInt = 0
    form: Literal["stored", "transposed", "widened"] = "stored"
    """Transposed has the tensor's rows as its columns. Widened has 2-bit codes as 4-bit ones."""


class State(Record):
    """A recurrent state."""

    kind: Literal["state"] = "state"
    dtype: Literal["float32"] = "float32"
    shape: tuple[PositiveInt, ...]
    in_place: bool = False
    """Whether a call may write the next state over this one."""


class Cache(Record):
    """An attention cache, with a row for each token. Every call writes it in place."""

    kind: Literal["cache"] = "cache"
    dtype: Literal["float32", "float16"]
    heads: PositiveInt
    size: PositiveInt

    def shape(self, rows: int) -> tuple[int, ...]:
        return 1, self.heads, rows, self.size

    def nbytes(self, rows: int) -> int:
        return self.heads * rows * self.size * (2 if self.dtype == "float16" else 4)


class Next(Record):
    """The state or cache `of`, after the call."""

    kind: Literal["next"] = "next"
    of: str


class Feed(Record):
    """A row for each token: its embedding, and then the two digits of each of `numbers`."""

    kind: Literal["feed"] = "feed"
    numbers: tuple[Literal["slot", "position"], ...] = ("slot", "position")
    """A token's row in the caches, and its rotary position."""


class Tape(Record):
    """One of the values from which the graph `commit` computes the states."""

    kind: Literal["tape"] = "tape"


class Signal(Record):
    """A value that a graph has at most one of. docs/bundles.md describes each."""

    kind: Literal[
        "count", "slots", "seen", "zero", "hidden", "last", "logits", "candidates", "best", "shortlist", "ids", "plan",
        "next_plan", "banned", "depths", "path", "offsets"
    ]  # fmt: skip


Port = Annotated[Weight | State | Cache | Next | Feed | Tape | Signal, Field(discriminator="kind")]
