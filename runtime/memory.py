"""Resumes from earlier work. A recurrent state cannot be rewound, so snapshots of it are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.engine import Arrays, Engine

STATE_BUDGET = 2**30
MAX_SNAPSHOTS = 64


@dataclass(eq=False)
class Snapshot:
    tokens: np.ndarray
    states: Arrays
    caches: Arrays | None = None
    """None while the device's caches still hold these tokens."""


class Memory:
    """Knows which tokens the engine has read, and keeps snapshots within a budget of bytes, dropping the stalest."""

    def __init__(self, engine: Engine, budget: int) -> None:
        self.engine, self.budget = engine, budget
        self.tokens: list[int] = []
        """The tokens in the device's caches."""
        self.settled = False
        """Whether the recurrent state, too, stands at the end of `tokens`. An interrupted call leaves it False."""
        self.snapshots: list[Snapshot] = []

    def resume(self, prompt: Sequence[int]) -> int:
        """Puts the engine at the longest known prefix that leaves a token of `prompt` to read. Returns its length."""
        wanted, live = np.array(prompt[:-1], np.int32), np.array(self.tokens, np.int32)
        length, best = self._usable(live, wanted) if self.settled else 0, None
        for snapshot in self.snapshots:
            if (usable := self._usable(snapshot.tokens, wanted)) > length:
                length, best = usable, snapshot
        in_place = min(length, _common(live, wanted))
        self._evacuate(in_place)
        self.settled, self.tokens = False, self.tokens[:in_place]
        self.engine.reserve(in_place, len(prompt), shrink=True)
        if best is not None:
            self.snapshots.sort(key=lambda snapshot: snapshot is best)
            self.engine.restore(best.states)
            if in_place < length:
                self.engine.restore({name: rows[:, :, :length] for name, rows in (best.caches or {}).items()})
        elif not length:
            self.engine.reset()
        self.tokens, self.settled = list(prompt[:length]), True
        self._trim()
        return length

    def mark(self) -> None:
        """Takes a snapshot of where the engine stands."""
        tokens = np.array(self.tokens, np.int32)
        if self.budget and not any(np.array_equal(tokens, snapshot.tokens) for snapshot in self.snapshots):
            self.snapshots.append(Snapshot(tokens, self.engine.states()))
            self._trim()

    def clear(self) -> None:
        self.tokens, self.settled, self.snapshots = [], False, []

    def export(self, tokens: Sequence[int]) -> Arrays:
        """The snapshot that saves most of the work of reading `tokens`, as named arrays."""
        wanted = np.array(tokens, np.int32)
        live = [Snapshot(np.array(self.tokens, np.int32), self.engine.states())] if self.settled else []
        best = max(self.snapshots + live, key=lambda snapshot: self._usable(snapshot.tokens, wanted), default=None)
        if best is None or not (length := self._usable(best.tokens, wanted)):
            return {}
        caches = self.engine.caches(length) if best.caches is None else best.caches
        return {"tokens": wanted[:length], **best.states, **{name: x[:, :, :length] for name, x in caches.items()}}

    def adopt(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Takes back what `export` gave, if it has the shapes of this program."""
        tokens, layout = arrays.get("tokens", np.empty(0)), self.engine.program.states
        if tokens.dtype != np.int32 or tokens.ndim != 1 or not 0 < len(tokens) <= self.engine.context:
            return False
        for name, state in layout.items():
            found = arrays.get(name, np.empty(0))
            if (found.shape, found.dtype) != (state.sized(len(tokens)), state.dtype) or not np.isfinite(found).all():
                return False
        states, caches = ({n: arrays[n] for n in names} for names in (self.engine.state_names, self.engine.cache_names))
        self.snapshots.append(Snapshot(tokens, states, caches))
        return True

    def _usable(self, known: np.ndarray, wanted: np.ndarray) -> int:
        """Attention caches can be cut anywhere, but a recurrent state serves only at the end of what it has read."""
        common = _common(known, wanted)
        return common if common == len(known) or not self.engine.state_names else 0

    def _evacuate(self, kept: int) -> None:
        """Copies the caches to the host for the snapshots that need more than their first `kept` tokens."""
        if any(snapshot.caches is None and len(snapshot.tokens) > kept for snapshot in self.snapshots):
            if self.settled:  # the conversation is being left, and may come back after its last reply
                self.mark()
            caches = self.engine.caches(len(self.tokens))
            for snapshot in self.snapshots:
                if snapshot.caches is None and len(snapshot.tokens) > kept:
                    snapshot.caches = caches

    def _trim(self) -> None:
        def size() -> int:
            parts = [part for s in self.snapshots for part in ({"": s.tokens}, s.states, s.caches or {})]
            return sum({id(array): array.nbytes for part in parts for array in part.values()}.values())

        while len(self.snapshots) > MAX_SNAPSHOTS or size() > self.budget:
            del self.snapshots[0]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
