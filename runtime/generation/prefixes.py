"""Resumes from earlier work. A recurrent state cannot be rewound, so snapshots of it are kept."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from runtime.engine.runner import Runner
from runtime.engine.sequence import Arrays, Sequence

STATE_BUDGET = 2**30
MAX_SNAPSHOTS = 64


@dataclass(eq=False)
class Snapshot:
    keys: np.ndarray
    cuts: list[int]
    states: Arrays
    caches: Arrays | None = None
    """None while the sequence's own caches still hold these rows."""


class PrefixCache:
    """Keeps snapshots of a sequence within a budget of bytes, dropping the stalest."""

    def __init__(self, runner: Runner, sequence: Sequence, budget: int) -> None:
        self.runner, self.sequence, self.budget = runner, sequence, budget
        self.snapshots: list[Snapshot] = []

    def known(self, keys: list[int], cuts: list[int] | None = None) -> tuple[int, Snapshot | None]:
        """The length of the longest prefix of `keys` to resume from, and its snapshot, unless the sequence has it.

        With `cuts`, only a prefix counts that was read in calls that ended there. It is then the same to the last bit.
        """
        wanted = np.array(keys, np.int64)
        shared = _shared(self.sequence, wanted, cuts)
        length, best = shared if self.runner.can_rewind(self.sequence, shared) else 0, None
        for snapshot in self.snapshots:
            usable = _shared(snapshot, wanted, cuts)
            # Attention caches can be cut anywhere, but a recurrent state serves only at the end of what it has read.
            if usable > length and (usable == len(snapshot.keys) or not self.sequence.recurrent):
                length, best = usable, snapshot
        return length, best

    def resume(self, keys: list[int], cuts: list[int] | None = None, marks: Collection[int] = ()) -> int:
        """Puts the sequence at what is `known`, and returns its length. Snapshots at `marks` count as used, too."""
        sequence, (length, best) = self.sequence, self.known(keys, cuts)
        if best is None or best.caches is None:
            self._evacuate(kept := length)
        else:  # only rows that equal its own can stay
            self._evacuate(kept := min(length, _shared(sequence, best.keys, best.cuts)))
        if best is None:
            self.runner.rewind(sequence, length)
        else:
            self._restore(best, length, kept)
        self.snapshots.sort(key=lambda s: (s is best, len(s.keys) in marks and _common(s.keys, keys) == len(s.keys)))
        self._trim()
        return length

    def mark(self) -> None:
        """Takes a snapshot of where the sequence stands."""
        keys, cuts = np.array(self.sequence.keys, np.int64), list(self.sequence.cuts)
        if self.budget and not any(cuts == s.cuts and np.array_equal(keys, s.keys) for s in self.snapshots):
            self.snapshots.append(Snapshot(keys, cuts, self.sequence.states()))
            self._trim()

    def clear(self) -> None:
        self.snapshots = []
        self.sequence.unsettle(0)

    def discard(self) -> None:
        """Forgets the sequence and all that rests on its rows, and wipes them: a NaN would survive masking."""
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.caches is not None]
        self.sequence.wipe()

    def export(self, keys: list[int], cuts: list[int] | None = None) -> Arrays:
        """The state that saves most of the work of reading `keys`, as named arrays. Empty if none saves any."""
        if not (length := self.resume(keys, cuts)):
            return {}
        read = {"tokens": np.array(keys[:length], np.int64), "cuts": np.array(self.sequence.cuts, np.int64)}
        return read | self.sequence.states() | self.sequence.caches()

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
        self.snapshots.append(Snapshot(keys, arrays.get("cuts", keys[:0]).ravel().tolist(), states, caches))
        return True

    def _restore(self, snapshot: Snapshot, length: int, kept: int) -> None:
        caches = {name: rows[:, :, :length] for name, rows in (snapshot.caches or {}).items() if kept < length}
        self.runner.restore(self.sequence, snapshot.keys[:length].tolist(), kept, snapshot.states | caches)
        self.sequence.cuts = [cut for cut in snapshot.cuts if cut <= length]
        for other in [other for other in self.snapshots if other.caches is snapshot.caches]:
            if len(other.keys) <= length:
                other.caches = None

    def _evacuate(self, kept: int) -> None:
        """Copies the caches to the host for the snapshots that need more than their first `kept` rows."""

        def endangered() -> list[Snapshot]:
            return [snapshot for snapshot in self.snapshots if snapshot.caches is None and len(snapshot.keys) > kept]

        if not endangered():
            return
        if sum(cache.nbytes(len(self.sequence)) for cache in self.runner.program.caches.values()) > self.budget:
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot not in endangered()]
            return  # the copy would only push out all others
        if self.sequence.settled:  # the conversation is being left, and may come back after its last reply
            self.mark()
        caches = self.sequence.caches()
        for snapshot in endangered():
            snapshot.caches = caches

    def _trim(self) -> None:
        def size() -> int:
            parts = [part for s in self.snapshots for part in ({"": s.keys}, s.states, s.caches or {})]
            return sum({id(array): array.nbytes for part in parts for array in part.values()}.values())

        while len(self.snapshots) > MAX_SNAPSHOTS or size() > self.budget:
            del self.snapshots[0]


def _shared(known: Sequence | Snapshot, keys: np.ndarray, cuts: list[int] | None) -> int:
    """The length of the common prefix. With `cuts`, of as many whole calls in it as ended at the same places."""
    length = _common(known.keys, keys)
    if cuts is None:
        return length
    return max((cut for cut in cuts[: _common(known.cuts, cuts)] if cut <= length), default=0)


def _common(first: np.ndarray | list[int], second: np.ndarray | list[int]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
