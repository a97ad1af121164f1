"""Runs a program's graphs over buffers that stay on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import onnxruntime as ort
from onnxruntime import OrtValue

from runtime.bundle import POSITION_BASE, VERIFY_WIDTH, Program
from runtime.devices import NUMPY_TYPES, Device
from runtime.embedding import WIDE, WIDENED, Embedding
from runtime.sampling import Scores

FIRST_CAPACITY = 2048
"""Caches start with room for this many tokens, and double. A GPU call costs by their size, not by what is in use."""
_SPARE = VERIFY_WIDTH
"""Further cache rows, which take the writes of padding tokens that pass the end."""
_STATELESS = ("head", "guess")

Arrays = dict[str, np.ndarray]


@dataclass
class _Lane:
    """The buffers and bound calls for one number of tokens."""

    buffers: dict[str, OrtValue] = field(default_factory=dict)
    calls: dict[tuple[object, ...], Callable[[], None]] = field(default_factory=dict)


class Engine:
    """Recurrent states alternate between two sets of buffers. Attention caches are written in place."""

    def __init__(self, device: Device, program: Program, context: int) -> None:
        self.device, self.program, self.context = device, program, context
        self.state_names = [name for name, state in program.states.items() if not state.is_cache]
        self.cache_names = [name for name, state in program.states.items() if state.is_cache]
        self.can_draft = any(role.startswith("draft") for role in program.graphs)
        self.capacity = 0
        self._vocabulary, self._embedding = device.bundle.manifest.vocabulary, Embedding(device.bundle)
        self._sides = [{name: self._zeros(name) for name in self.state_names} for _ in range(2)]
        self._side = 0
        self._overwrites = all(program.states[name].in_place for name in self.state_names)
        """Whether a single token, which is never taken back, stays on its side. That spares the CPU a copy."""
        self._fixed: dict[str, OrtValue] = {}
        """Weights, caches, and the single hidden rows that graphs hand to each other."""
        self._lanes: dict[int, _Lane] = {}
        self._sessions: dict[tuple[str, int], ort.InferenceSession] = {}
        self.bindings = 0
        """How many calls have been bound to their buffers. The first run of each is slow."""
        self._width = self._count = self._draft_position = self._guesses = 0
        self.reserve(0, 1)

    # The model

    def span(self, tokens: int) -> int:
        """How many of `tokens` the next call should read: the narrowest graph that two calls would do with."""
        widths = self.program.widths
        return min(tokens, next((width for width in widths if width > 1 and tokens <= 2 * width), widths[-1]))

    def read(self, tokens: Sequence[int], position: int) -> None:
        """Advances the state over tokens that fit one call."""
        self.try_out(tokens, position)
        self.keep(len(tokens))

    def try_out(self, tokens: Sequence[int], position: int) -> None:
        """Computes the hidden states of tokens. `keep` must follow."""
        self._width, self._count, self._draft_position = self.width_for(len(tokens)), len(tokens), position
        self.reserve(position, max(position + len(tokens), self._width))  # DirectML scatters no more rows than fit
        self._run("body", self._width, self._feed(tokens, position, self._width))

    def keep(self, tokens: int) -> None:
        """Advances the state over the first tokens of the last call. Fewer than all need `VERIFY_WIDTH` at most."""
        leaves_a_tape = self.device.static and self._width == VERIFY_WIDTH
        if "commit" in self.program.graphs and (leaves_a_tape or tokens < self._count):
            self._run("commit", self._width, {"count": np.array([tokens])})
        self._side = self._next_side(self._width)

    def scores(self) -> Scores:
        """What follows the last token of the last call."""
        return self._head(1, "last")[0]

    def all_scores(self) -> list[Scores]:
        """What follows each token of the last call."""
        return self._head(self._width, self._hidden)[: self._count]

    def width_for(self, tokens: int) -> int:
        return next(width for width in self.program.widths if width >= tokens) if self.device.static else tokens

    # The draft layer

    def follow(self, tokens: Sequence[int]) -> None:
        """Shows the draft layer the tokens that follow those of the last call."""
        self._guesses = 0
        self._draft(tokens, self._width, self._hidden)

    def guess(self) -> tuple[int, float]:
        """The draft layer's choice for the token after those it has seen, and about how likely it finds it."""
        hidden = f"guess.{self._guesses % 2}"
        if "guess" in self.program.graphs:
            token, chance = self.device.read(self._run("guess", 1, {}, hidden=hidden)["best"])[0]
            return int(token), float(chance)
        ids, logits = self._head(1, hidden)[0].best(16)
        return int(ids[0]), float(1 / np.exp(logits - logits[0]).sum())

    def follow_guess(self, token: int) -> None:
        self._guesses += 1
        self._draft([token], 1, f"guess.{(self._guesses - 1) % 2}")

    def _draft(self, tokens: Sequence[int], width: int, hidden: str) -> None:
        feed = self._feed(tokens, self._draft_position, width)
        self._run("draft", width, feed, hidden=hidden, last=f"guess.{self._guesses % 2}")
        self._draft_position += len(tokens)

    # Memory

    def reserve(self, kept: int, needed: int, shrink: bool = False) -> None:
        """Makes room in the caches for `needed` tokens, keeping the first `kept`."""
        capacity = min(max(self.context, needed), max(FIRST_CAPACITY, 1 << (needed - 1).bit_length()))
        if not self.cache_names or not (capacity > self.capacity or (shrink and 4 * capacity <= self.capacity)):
            return
        fresh = {"slots": self.device.allocate(np.arange(capacity + _SPARE, dtype=np.int32))}
        for name in self.cache_names:
            fresh[name] = self._zeros(name, capacity + _SPARE)
            if kept:
                self.device.write(fresh[name], self.device.read(self._fixed[name])[:, :, :kept])
        self._sessions = {key: session for key, session in self._sessions.items() if key[0] in _STATELESS}
        for lane in self._lanes.values():
            lane.calls = {key: call for key, call in lane.calls.items() if key[0] in _STATELESS}
        self._fixed, self.capacity = self._fixed | fresh, capacity  # last, so that a failure above loses nothing

    def states(self) -> Arrays:
        return {name: self.device.read(buffer).copy() for name, buffer in self._sides[self._side].items()}

    def caches(self, tokens: int) -> Arrays:
        return {name: self.device.read(self._fixed[name])[:, :, :tokens].copy() for name in self.cache_names}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            self.device.write(self._sides[self._side].get(name) or self._fixed[name], array)

    def reset(self) -> None:
        if self.state_names:
            self._run("reset", 1, {})

    def _zeros(self, name: str, rows: int = 0) -> OrtValue:
        state = self.program.states[name]
        return self.device.allocate(np.zeros(state.sized(rows), state.dtype))

    # Calls

    @property
    def _hidden(self) -> str:
        return "last" if self._width == 1 else "hidden"

    def _next_side(self, width: int) -> int:
        return self._side if width == 1 and self._overwrites else 1 - self._side

    def _feed(self, tokens: Sequence[int], position: int, width: int) -> Arrays:
        real = len(tokens)
        places = np.arange(position, position + width).clip(None, (self.capacity or self.context) + _SPARE - 1)
        rows = self._embedding.rows([*tokens, *[tokens[-1]] * (width - real)])
        feed = np.column_stack([rows, places // POSITION_BASE % POSITION_BASE, places % POSITION_BASE])
        return {"feed": feed, "count": np.array([real])}

    def _head(self, width: int, hidden: str) -> list[Scores]:
        buffers = self._run("head", width, {}, hidden=hidden)
        logits = cache(partial(self.device.read, buffers["logits"]))
        best = self.device.read(buffers["candidates"]) if "candidates" in buffers else [None] * width
        return [Scores(partial(lambda row: logits()[row], row), self._vocabulary, best[row]) for row in range(width)]

    def _run(self, role: str, width: int, uploads: Arrays, **renamed: str) -> Mapping[str, OrtValue]:
        if width not in self._lanes and not self.device.static and width > VERIFY_WIDTH:
            self._lanes = {kept: lane for kept, lane in self._lanes.items() if kept <= VERIFY_WIDTH}
        lane = self._lanes.setdefault(width, _Lane())
        key = role, role in ("body", "commit", "reset") and self._side, *renamed.values()
        if key not in lane.calls:
            lane.calls[key] = self._bind(role, width, renamed)
        for name, array in uploads.items():
            if name in lane.buffers:
                self.device.write(lane.buffers[name], array)
        lane.calls[key]()
        return lane.buffers

    def _bind(self, role: str, width: int, renamed: Mapping[str, str]) -> Callable[[], None]:
        if (role, width) not in self._sessions:
            file = self.program.graphs.get(f"{role}-{width}") or self.program.graphs[role]
            sizes = {"tokens": width, "context": self.capacity + _SPARE}
            self._sessions[role, width] = self.device.session(file, sizes)
        session, options = self._sessions[role, width], ort.RunOptions()
        binding, self.bindings = session.io_binding(), self.bindings + 1
        for port in session.get_inputs():
            binding.bind_ortvalue_input(port.name, self._buffer(renamed.get(port.name, port.name), port, width))
        for port in session.get_outputs():
            binding.bind_ortvalue_output(port.name, self._buffer(renamed.get(port.name, port.name), port, width))
        if self.device.static:  # DirectML records a call once and replays it, with the buffers it had then
            options.add_run_config_entry("gpu_graph_id", str(self.bindings))
        return partial(session.run_with_iobinding, binding, options)

    def _buffer(self, name: str, port: ort.NodeArg, width: int) -> OrtValue:
        plain = name.removeprefix("next.")
        if plain in self.program.states:
            return self._sides[self._side if plain == name else self._next_side(width)].get(plain) or self._fixed[plain]
        stored, _, first_row = name.partition("@")
        weight = stored in self.device.bundle.manifest.tensors
        owner = self._fixed if weight or name.startswith(("last", "guess", "slots")) else self._lanes[width].buffers
        if name not in owner:
            rows = min(width, VERIFY_WIDTH) if name.startswith("tape") else width
            shape = [size if isinstance(size, int) else rows for size in port.shape]
            if first_row == WIDE:
                owner[name] = self.device.allocate(WIDENED.take(self.device.bundle.tensor(stored), 0).reshape(shape))
            elif weight:
                owner[name] = self.device.allocate(self.device.bundle.tensor(stored)[int(first_row or 0) :][: shape[0]])
            else:
                owner[name] = self.device.allocate(np.zeros(shape, NUMPY_TYPES[port.type]))
        return owner[name]
