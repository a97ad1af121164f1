"""Binds a program's graphs to buffers, by what the manifest says each port is, and runs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from weakref import WeakValueDictionary

import numpy as np
import onnxruntime as ort

from runtime.bundle import Program, Role
from runtime.bundle.ports import DIGIT_BASE, VERIFY_WIDTH, Cache, Next, State, Tape, Weight
from runtime.engine.sequence import SLOTS, Sequence
from runtime.errors import DeltaportError
from runtime.providers.device import Buffer, Device

_NOTHING: Mapping = MappingProxyType({})
_MASKS = 64
"""How many of a constraint's masks stay on the device. A schema has a few dozen."""


@dataclass(frozen=True)
class Inputs:
    """What one call reads, a row for each token."""

    keys: list[int]
    """What identifies each row to the prefix cache. For a token, that is its id."""
    slot: int
    """The first row's place in the caches. The others follow it."""
    embeddings: np.ndarray | None = None
    """By default, those of the tokens `keys`."""
    leaves: tuple[int, ...] = ()
    """The last rows may be other tokens for the places of earlier ones, which no row follows. These are the places."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def chain(self) -> int:
        """How many rows come before the leaves."""
        return len(self) - len(self.leaves)

    def depths(self, width: int) -> np.ndarray:
        """The place of each row, padding included."""
        return np.array([*range(self.chain), *self.leaves, *range(len(self), width)], np.int32)

    def after(self, row: int, token: int) -> int | None:
        """The row in which `token` follows a row."""
        rows = np.flatnonzero(self.depths(len(self)) == row + 1).tolist() if row < self.chain else []
        return next((row for row in rows if self.keys[row] == token), None)


def digits(numbers: np.ndarray) -> np.ndarray:
    """Two columns for each, as a feed holds them."""
    return np.stack(np.divmod(numbers, DIGIT_BASE), 2).reshape(len(numbers), -1)


@dataclass(frozen=True)
class _Bound:
    run: Callable[[], None]
    buffers: dict[str, Buffer]
    """By the kind of their port, for the kinds that a graph has one of."""


@dataclass
class _Lane:
    """The buffers for one number of tokens, and the calls that need no sequence."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    calls: dict[tuple[object, ...], object] = field(default_factory=dict)
    in_picture: bool = False
    """Whether its `offsets` are other than zeros. Text then needs no upload of them."""


class Graphs:
    """Graphs of one width pass values through the buffers of a lane. Named buffers pass them between widths."""

    def __init__(self, device: Device, program: Program) -> None:
        self.device, self.program = device, program
        self.bindings = 0
        """How many calls have been bound. The first run of each is slow."""
        self.named: dict[str, Buffer] = {}
        self._lanes: dict[int, _Lane] = {}
        self._sessions: WeakValueDictionary[tuple[object, ...], ort.InferenceSession] = WeakValueDictionary()
        """Each lives as long as a call is bound to it."""
        self._uploaded = lru_cache(_MASKS)(lambda data: device.allocate(np.frombuffer(data, np.uint8).astype(np.int32)))
        self._recalled: dict[str, Buffer] = {}

    def run(
        self,
        role: Role,
        width: int,
        sequence: Sequence | None = None,
        sides: tuple[int, int] = (0, 0),
        routes: Mapping[str, str] = _NOTHING,
        uploads: Mapping[str, np.ndarray] = _NOTHING,
    ) -> Mapping[str, Buffer]:
        """Runs a graph that reads the states on the first of `sides`, and writes those on the second.

        `routes`, `uploads` and the result go by the kind of a port. A route gives it a named buffer in place of the
        lane's, and `last` always has one.
        """
        if width not in self._lanes and width > VERIFY_WIDTH and not self.program.padded:
            self._drop_wide_lanes(sequence)
        lane = self._lanes.setdefault(width, _Lane())
        reach = sequence.reach(width) if sequence is not None and self._reads_seen(width) else None
        calls, key = lane.calls if sequence is None else sequence.calls, (width, role, sides, reach, *routes.items())
        if not isinstance(bound := calls.get(key), _Bound):
            bound = calls[key] = self._bind(role, width, sequence, sides, {"last": "last", **routes})
        if (offsets := bound.buffers.get("offsets")) and lane.in_picture != ("offsets" in uploads):
            if lane.in_picture:
                self.device.write(offsets, np.zeros(offsets.shape))
            lane.in_picture = not lane.in_picture
        for kind, array in uploads.items():
            if kind in bound.buffers:
                self.device.write(bound.buffers[kind], array)
        bound.run()
        return bound.buffers

    def keep(self, buffer: Buffer, name: str) -> None:
        """Copies a buffer to a named one, before a later run writes over it."""
        if name not in self.named:
            self.named[name] = self.device.zeros(buffer.shape, buffer.dtype)
        self.device.copy(buffer, self.named[name])

    def recall(self, values: np.ndarray, name: str) -> None:
        """Puts some bytes into a named buffer of int32. The latest stay on the device, and need no second upload."""
        if (buffer := self._uploaded(values.tobytes())) is not self._recalled.get(name):
            self.keep(buffer, name)
            self._recalled[name] = buffer

    def _reads_seen(self, width: int) -> bool:
        return width > VERIFY_WIDTH and "seen" in self.program.ports

    def _drop_wide_lanes(self, sequence: Sequence | None) -> None:
        """Without padding, each prompt has another width."""
        for width in [width for width in self._lanes if width > VERIFY_WIDTH]:
            del self._lanes[width]
            if sequence is not None:
                sequence.unbind(width)

    def _bind(
        self, role: Role, width: int, sequence: Sequence | None, sides: tuple[int, int], routes: Mapping[str, str]
    ) -> _Bound:
        session, signals = self._session(role, width, sequence), dict[str, Buffer]()

        def buffer(declared: ort.NodeArg) -> Buffer:
            if (port := self.program.ports.get(name := declared.name)) is None:
                raise DeltaportError(f"the bundle's manifest lists no port {name}")
            if isinstance(port, Weight):
                return self.device.weight(port, *layout_of(declared, width))
            if isinstance(port, Tape):
                return owned(self.device.zeros, self._lanes[width].buffers, name, declared, min(width, VERIFY_WIDTH))
            if isinstance(port, State | Cache | Next) or port.kind in ("slots", "seen"):
                assert sequence is not None
                if port.kind == "seen":  # kept with the call, because a binding does not keep its array alive
                    signals["seen"] = self.device.allocate(np.arange(sequence.reach(width), dtype=np.int32))
                    return signals["seen"]
                if isinstance(port, Next):
                    return sequence.buffer(port.of, sides[1])
                return sequence.buffer(SLOTS if port.kind == "slots" else name, sides[0])
            owner = self.named if port.kind in routes else self._lanes[width].buffers
            signals[port.kind] = owned(self.device.zeros, owner, routes.get(port.kind, port.kind), declared, width)
            return signals[port.kind]

        inputs = {declared.name: buffer(declared) for declared in session.get_inputs()}
        outputs = {declared.name: buffer(declared) for declared in session.get_outputs()}
        self.bindings += 1
        return _Bound(self.device.bind(session, width, inputs, outputs), signals)

    def _session(self, role: Role, width: int, sequence: Sequence | None) -> ort.InferenceSession:
        if (graph := self.program.graph(role, width)) is None:
            raise DeltaportError(f"the bundle's manifest lists no graph {role} for {width} tokens")
        sizes = {"tokens": width} | ({} if sequence is None else {"context": sequence.rows})
        if (session := self._sessions.get(key := (graph.file, *sizes.values()))) is None:
            session = self._sessions[key] = self.device.session(self.program, graph, sizes)
        return session


def owned(make: Callable[..., Buffer], owner: dict[str, Buffer], name: str, declared: ort.NodeArg, rows: int) -> Buffer:
    """The `owner`'s buffer for a port. The first time, `make` gets its shape and type."""
    if name not in owner:
        owner[name] = make(*layout_of(declared, rows))
    return owner[name]


def layout_of(declared: ort.NodeArg, rows: int) -> tuple[tuple[int, ...], str]:
    """The shape and type of a port, with `rows` for the size that the graph leaves open."""
    dtype = declared.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else rows for size in declared.shape)
    return shape, "float32" if dtype == "float" else dtype
