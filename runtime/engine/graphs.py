"""Binds a program's graphs to buffers, by what the manifest says each port is, and runs them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
import onnxruntime as ort

from runtime.bundle import Program, Role
from runtime.bundle.ports import DIGIT_BASE, VERIFY_WIDTH, Cache, Feed, Next, State, Tape, Weight
from runtime.engine.sequence import SLOTS, Sequence
from runtime.errors import DeltaportError
from runtime.providers.device import Buffer, Device

_TYPES = {"tensor(float)": "float32"}


@dataclass(frozen=True)
class Inputs:
    """What one call reads, a row for each token."""

    keys: list[int]
    """What identifies each row to the prefix cache."""
    embeddings: np.ndarray
    slot: int
    """The first row's place in the caches. The others follow it."""
    positions: np.ndarray
    """For rotary attention."""

    def __len__(self) -> int:
        return len(self.keys)


@dataclass(frozen=True)
class Wiring:
    """Which of several buffers a call uses."""

    sides: tuple[int, int] = (0, 0)
    """Of the recurrent states that it reads, and of those that it writes."""
    hidden: str | None = None
    """The named row that it reads as `hidden`. None is the rows that the body of the same width wrote."""
    last: str = "last"
    """The named row that it writes as `last`."""


@dataclass
class _Lane:
    """The buffers for one number of tokens, and the calls that need no sequence."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    calls: dict[tuple[object, ...], Callable[[], None]] = field(default_factory=dict)


class Graphs:
    def __init__(self, device: Device, program: Program) -> None:
        self.device, self.program = device, program
        self.bindings = 0
        """How many calls have been bound. The first run of each is slow."""
        self.rows: dict[str, Buffer] = {}
        """Single hidden rows, which graphs of any width hand to each other."""
        self._lanes: dict[int, _Lane] = {}
        self._sessions: WeakValueDictionary[tuple[object, ...], ort.InferenceSession] = WeakValueDictionary()
        """Each lives as long as a call is bound to it."""
        self._feed = next(port for port in program.ports.values() if isinstance(port, Feed))

    def run(
        self, role: Role, width: int, sequence: Sequence | None, wiring: Wiring, **uploads: np.ndarray
    ) -> Mapping[str, Buffer]:
        """Takes and returns buffers by the kind of their port. Results hold until the next run of that width."""
        if width not in self._lanes and width > VERIFY_WIDTH and not self.program.padded:
            self._drop_wide_lanes(sequence)
        lane = self._lanes.setdefault(width, _Lane())
        calls, key = lane.calls if sequence is None else sequence.calls, (width, role, wiring)
        if key not in calls:
            calls[key] = self._bind(role, width, sequence, wiring)
        for kind, array in uploads.items():
            if kind in lane.buffers:
                self.device.write(lane.buffers[kind], array)
        calls[key]()
        return lane.buffers

    def uploads(self, inputs: Inputs, width: int) -> dict[str, np.ndarray]:
        """The ports `feed` and `count`. Padding repeats the last row, in the slots that follow."""
        real, hidden = inputs.embeddings.shape
        feed = np.empty((width, hidden + 2 * len(self._feed.numbers)), np.float32)
        feed[:real, :hidden], feed[real:, :hidden] = inputs.embeddings, inputs.embeddings[-1]
        rows = np.arange(width)
        numbers = {"slot": inputs.slot + rows, "position": inputs.positions[np.minimum(rows, real - 1)]}
        for index, name in enumerate(self._feed.numbers):
            feed[:, hidden + 2 * index], feed[:, hidden + 2 * index + 1] = np.divmod(numbers[name], DIGIT_BASE)
        return {"feed": feed, "count": np.array([real], np.int32)}

    def _drop_wide_lanes(self, sequence: Sequence | None) -> None:
        """Without padding, each prompt has another width."""
        wide = {width for width in self._lanes if width > VERIFY_WIDTH}
        self._lanes = {width: lane for width, lane in self._lanes.items() if width not in wide}
        if sequence is not None:
            sequence.calls = {key: call for key, call in sequence.calls.items() if key[0] not in wide}

    def _bind(self, role: Role, width: int, sequence: Sequence | None, wiring: Wiring) -> Callable[[], None]:
        if (graph := self.program.graph(role, width)) is None:
            raise DeltaportError(f"the bundle's manifest lists no graph {role} for {width} tokens")
        sizes = {"tokens": width} | ({} if sequence is None else {"context": sequence.capacity + sequence.spare})
        if (session := self._sessions.get(key := (graph.file, *sizes.values()))) is None:
            session = self._sessions[key] = self.device.session(self.program, graph, sizes)
        inputs, outputs = (
            {port.name: self._buffer(port, width, sequence, wiring) for port in ports}
            for ports in (session.get_inputs(), session.get_outputs())
        )
        self.bindings += 1
        return self.device.bind(session, inputs, outputs)

    def _buffer(self, declared: ort.NodeArg, width: int, sequence: Sequence | None, wiring: Wiring) -> Buffer:
        if (port := self.program.ports.get(declared.name)) is None:
            raise DeltaportError(f"the bundle's manifest lists no port {declared.name}")
        if isinstance(port, State | Cache | Next) or port.kind == "slots":
            assert sequence is not None
            if isinstance(port, Next):
                return sequence.buffer(port.of, wiring.sides[1])
            return sequence.buffer(SLOTS if port.kind == "slots" else declared.name, wiring.sides[0])
        rows = min(width, VERIFY_WIDTH) if isinstance(port, Tape) else width
        shape = tuple(size if isinstance(size, int) else rows for size in declared.shape)
        dtype = _TYPES.get(declared.type, declared.type.removeprefix("tensor(").removesuffix(")"))
        if isinstance(port, Weight):
            return self.device.weight(port, shape, dtype)
        owner, name = self._lanes[width].buffers, declared.name if isinstance(port, Tape) else port.kind
        if row := {"hidden": wiring.hidden, "last": wiring.last}.get(port.kind):
            owner, name = self.rows, row
        if name not in owner:
            owner[name] = self.device.allocate(np.zeros(shape, dtype))
        return owner[name]
