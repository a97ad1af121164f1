"""What a model has read of one text: its keys, and the states and caches that they led to."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate

import numpy as np

from runtime.bundle import Program, Role
from runtime.bundle.ports import DEEP_RUNS, VERIFY_WIDTH
from runtime.bundle.vision import Place
from runtime.providers.device import Buffer, Device

FIRST_CAPACITY = 2048
"""Caches start with room for this many tokens, and double. DirectML's calls cost by their size, not by their use."""
DEEP = 4096
"""From this many tokens on, the graph `deep` is quicker than the body."""
SIDES = range(3)
"""Calls alternate between the first two. A leap keeps one, and alternates between the others."""
SLOTS = "slots"
"""The name of the buffer that holds 0, 1, 2... for each row of a cache."""

Arrays = dict[str, np.ndarray]


class Sequence:
    """A call writes the recurrent states to another side, so that it can be taken back. Caches are written in place."""

    def __init__(self, device: Device, program: Program, context: int) -> None:
        self.device, self.program, self.context = device, program, context
        self.keys: list[int] = []
        """What identifies each row that the caches hold. For a token, that is its id."""
        self._positions = [0]
        """The rotary position of each key, and of the next."""
        self.cuts: list[int] = []
        """Where each call ended, as far as all were whole calls over a prompt. Other cuts would round differently."""
        self.settled = True
        """Whether the recurrent states, too, stand at the end of `keys`. An interrupted change leaves it False."""
        self.side = 0
        """The side that holds the states."""
        self.spare = min(
            (width for width in program.widths if program.padded and width >= VERIFY_WIDTH), default=VERIFY_WIDTH
        )
        """Further rows in each cache, for padding that passes the end: enough for the narrowest graph for prompts."""
        self.capacity = self.rows = 0
        """The tokens that the caches have room for, and all their rows."""
        self.deep_from = DEEP if program.graph("deep") else math.inf
        self.calls: dict[tuple[object, ...], object] = {}
        """The calls that are bound to its buffers. Each key starts with the width."""
        self._caches: dict[str, Buffer] = {}
        self._states, self._cache_layout = program.states, program.caches
        self._sides: list[dict[str, Buffer]] = [{} for _ in SIDES]
        self.reserve(1)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def recurrent(self) -> bool:
        return bool(self._states)

    def buffer(self, name: str, side: int) -> Buffer:
        if name in self._caches:
            return self._caches[name]
        if name not in self._sides[side]:
            self._sides[side][name] = self.device.zeros(self._states[name].shape, self._states[name].dtype)
        return self._sides[side][name]

    def positions(self, slot: int, keys: Iterable[int] = ()) -> list[int]:
        """Those of `keys` that stand from `slot` on, and of the next. Beyond its own keys, the sequence is text."""
        start = self._positions[min(slot, len(self))] + max(0, slot - len(self))
        return list(accumulate((1 if key >= 0 else Place.of(key).advance for key in keys), initial=start))

    def body(self, width: int) -> Role:
        """The graph that reads the next tokens."""
        return "deep" if width == 1 and len(self) >= self.deep_from else "body"

    def reach(self, width: int) -> int:
        """How many rows of the caches a call must look at. It is rounded up, as each number needs its own binding."""
        return min(self.rows, 1 << (len(self) + width - 1).bit_length())

    def unbind(self, width: int) -> None:
        """Lets go of the calls of one width, and with them of their sessions."""
        self.calls = {key: call for key, call in self.calls.items() if key[0] != width}

    def unsettle(self, kept: int) -> None:
        """Comes before any change to the states, or to the caches after their first `kept` rows."""
        self.settled = False
        del self.keys[kept:], self._positions[kept + 1 :]
        del self.cuts[bisect_right(self.cuts, kept) :]

    def settle(self, keys: list[int], side: int) -> None:
        """Ends a change, after which the states on `side` have also read `keys`."""
        self._positions[len(self) :] = self.positions(len(self), keys)
        self.keys += keys
        self.side, self.settled = side, True

    def cut(self, start: int) -> None:
        """Notes that one whole call over a prompt has read all from `start` on."""
        if start == (self.cuts[-1] if self.cuts else 0):
            self.cuts.append(len(self))

    def capacity_for(self, needed: int) -> int:
        return min(self.context, max(FIRST_CAPACITY, 1 << (needed - 1).bit_length()))

    def reserve(self, needed: int, slack: float = math.inf) -> None:
        """Makes room in the caches for `needed` tokens. They shrink if they have over `slack` times that room."""
        capacity = self.capacity_for(needed)
        if capacity <= self.capacity <= slack * capacity or not (layout := self._cache_layout):
            return
        rows = capacity + self.spare
        rows += -rows % (4 * DEEP_RUNS) if self.program.graph("deep") else 0
        if self._caches:
            caches = self.device.resize(self.program, {name: self._caches[name] for name in layout}, rows, len(self))
        else:
            caches = {name: self.device.zeros(cache.shape(rows), cache.dtype) for name, cache in layout.items()}
        caches[SLOTS] = self.device.allocate(np.arange(rows, dtype=np.int32))
        # Last, so that a failure above loses nothing.
        self.calls, self._caches, self.capacity, self.rows = {}, caches, capacity, rows

    def wipe(self) -> None:
        self.unsettle(0)
        for name in self._cache_layout:
            self.device.write(buffer := self._caches[name], np.zeros(buffer.shape, buffer.dtype))

    def states(self) -> Arrays:
        return {name: self.device.read(self.buffer(name, self.side)).copy() for name in self._states}

    def caches(self) -> Arrays:
        return {name: self.device.read(self._caches[name])[:, :, : len(self)].copy() for name in self._cache_layout}

    def restore(self, keys: list[int], kept: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Stands at the end of `keys`. `arrays` are the states, and the caches unless all `keys` are `kept`."""
        self.unsettle(kept)
        self.reserve(len(keys))
        for name, array in arrays.items():
            self.device.write(self.buffer(name, self.side), array)
        self.settle(keys[kept:], self.side)
