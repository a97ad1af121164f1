"""Resumes from earlier work. A recurrent state cannot be rewound, so snapshots of it are kept."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from runtime.engine.runner import Runner
from runtime.engine.sequence import Arrays, Sequence

STATE_BUDGET = 2**30
MAX_SNAPSHOTS = 64


@dataclass(eq=False)
class Snapshot:
    keys: np.ndarray
    states: Arrays
    caches: Arrays | None = None
    """None while the sequence's own caches still hold these rows."""


class PrefixCache:
    """Keeps snapshots of a sequence within a budget of bytes, dropping the stalest."""

    def __init__(self, runner: Runner, sequence: Sequence, budget: int) -> None:
        self.runner, self.sequence, self.budget = runner, sequence, budget
        self.snapshots: list[Snapshot] = []

    def resume(self, keys: list[int]) -> int:
        """Puts the sequence at the longest known prefix of `keys`, and returns its length."""
        wanted = np.array(keys, np.int64)
        shared = _common(np.array(self.sequence.keys, np.int64), wanted)
        length, best = shared if self.runner.can_rewind(self.sequence, shared) else 0, None
        for snapshot in self.snapshots:
            if (usable := self._usable(snapshot, wanted)) > length:
                length, best = usable, snapshot
        self._evacuate(kept := min(length, shared))
        if best is None:
            self.runner.rewind(self.sequence, length)
        else:
            self.snapshots.sort(key=lambda snapshot: snapshot is best)
            caches = {name: rows[:, :, :length] for name, rows in (best.caches or {}).items() if kept < length}
            self.runner.restore(self.sequence, keys[:length], kept, best.states | caches)
        self._trim()
        return length

    def mark(self) -> None:
        """Takes a snapshot of where the sequence stands."""
        keys = np.array(self.sequence.keys, np.int64)
        if self.budget and not any(np.array_equal(keys, snapshot.keys) for snapshot in self.snapshots):
            self.snapshots.append(Snapshot(keys, self.sequence.states()))
            self._trim()

    def clear(self) -> None:
        self.snapshots = []
        self.sequence.unsettle(0)

    def export(self, keys: list[int]) -> Arrays:
        """The state that saves most of the work of reading `keys`, as named arrays. Empty if none saves any."""
        if not (length := self.resume(keys)):
            return {}
        return {"tokens": np.array(keys[:length], np.int64), **self.sequence.states(), **self.sequence.caches()}

    def adopt(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Takes back what `export` gave, if it has the shapes of this program."""
        keys, program = arrays.get("tokens", np.empty(0)), self.runner.program
        if keys.dtype.kind != "i" or keys.ndim != 1 or not 0 < len(keys) <= self.sequence.context:
            return False
        layout = [(name, state.shape, state.dtype) for name, state in program.states.items()]
        for name, shape, dtype in [*layout, *((n, c.shape(len(keys)), c.dtype) for n, c in program.caches.items())]:
            found = arrays.get(name, np.empty(0))
            if (found.shape, found.dtype) != (shape, dtype) or not np.isfinite(found).all():
                return False
        states, caches = ({name: arrays[name] for name in names} for names in (program.states, program.caches))
        self.snapshots.append(Snapshot(keys, states, caches))
        return True

    def _usable(self, snapshot: Snapshot, wanted: np.ndarray) -> int:
        """Attention caches can be cut anywhere, but a recurrent state serves only at the end of what it has read."""
        common = _common(snapshot.keys, wanted)
        return common if common == len(snapshot.keys) or not self.sequence.recurrent else 0

    def _evacuate(self, kept: int) -> None:
        """Copies the caches to the host for the snapshots that need more than their first `kept` rows."""
        if any(snapshot.caches is None and len(snapshot.keys) > kept for snapshot in self.snapshots):
            if self.sequence.settled:  # the conversation is being left, and may come back after its last reply
                self.mark()
            caches = self.sequence.caches()
            for snapshot in self.snapshots:
                if snapshot.caches is None and len(snapshot.keys) > kept:
                    snapshot.caches = caches

    def _trim(self) -> None:
        def size() -> int:
            parts = [part for s in self.snapshots for part in ({"": s.keys}, s.states, s.caches or {})]
            return sum({id(array): array.nbytes for part in parts for array in part.values()}.values())

        while len(self.snapshots) > MAX_SNAPSHOTS or size() > self.budget:
            del self.snapshots[0]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
