"""What one call verifies."""

from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.engine.graphs import Inputs


class Leaf(NamedTuple):
    """Another token for a place of the chain. If it is the right one, the call gives one token after it."""

    place: int
    token: int


@dataclass(frozen=True)
class Guesses:
    chain: list[int] = field(default_factory=list)
    """Each follows the one before."""
    leaves: list[Leaf] = field(default_factory=list)

    def first(self, count: int) -> Guesses:
        return Guesses(self.chain[:count], [leaf for leaf in self.leaves if leaf.place < count])

    def after(self, unread: list[int], slot: int) -> Inputs:
        keys = [*unread, *self.chain, *(leaf.token for leaf in self.leaves)]
        return Inputs(keys, slot, leaves=tuple(len(unread) + leaf.place for leaf in self.leaves))
