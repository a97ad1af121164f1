"""Runs the vision tower: a block at a time, in calls of some patches that attend to the whole picture."""

import math
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

from runtime.bundle import Program, Role
from runtime.bundle.ports import Weight
from runtime.bundle.vision import BLOCKS, View, Vision
from runtime.engine.expected import Expected
from runtime.engine.graphs import layout_of, owned
from runtime.engine.scores import finite
from runtime.errors import DeltaportError
from runtime.providers.device import Buffer, Device

WIDEST_CALL, LOGITS = 128, 2**17
"""The most tokens in a call, and those times the picture's. That bounds its time and its scratch memory."""
_STEP, _STEPS = 4 << 30, (1, 2, 4, 8)
"""Such calls would leave a large GPU idle. Both limits grow by the steps of its own memory, and take 3% of that."""
_SHARED = "keys", "values", "absent"


def patches(view: View, vision: Vision) -> dict[str, np.ndarray]:
    """The tower's inputs, as (tokens, patches of a token, values)."""
    merge, patch = vision.merge, vision.patch

    def by_token(grid: np.ndarray) -> np.ndarray:
        squares = grid.reshape(view.rows, merge, view.columns, merge, -1).swapaxes(1, 2)
        return squares.reshape(view.rows * view.columns, merge**2, -1).astype(np.float32)

    rows, columns = view.rows * merge, view.columns * merge
    pixels = by_token(view.pixels().reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3))
    pixels *= np.repeat(np.float32(vision.scale), patch**2)
    pixels += np.repeat(np.float32(vision.shift), patch**2)
    places = np.moveaxis(np.indices((rows, columns)), 0, 2)
    shares = places / np.maximum(1, [rows - 1, columns - 1])
    return {"pixels": pixels, "places": by_token(places), "shares": by_token(shares)}


def probe(vision: Vision) -> View:
    """The self-test's picture, which takes two calls."""
    rows, columns, side = 17, 8, vision.patch * vision.merge
    y, x, colour = np.indices((rows * side, columns * side, 3))
    return View(b"", rows, columns, lambda: (y * y // 50 + x * (1 + colour) + x * y // 30).astype(np.uint8))


def sample(embeddings: np.ndarray) -> np.ndarray:
    """What the self-test compares of them."""
    return embeddings[::9, :: math.ceil(embeddings.shape[1] / 32)]


class Tower:
    """The tower's graphs in one program. Its weights reach the device when they are first used."""

    def __init__(self, device: Device, program: Program) -> None:
        assert device.bundle.manifest.vision
        self.device, self.program, self._vision = device, program, device.bundle.manifest.vision
        self._steps = max(steps for steps in _STEPS if steps == 1 or steps * _STEP <= device.adapter.dedicated_bytes)
        self._sizes: dict[str, int] = {}
        self._sessions: dict[Role, ort.InferenceSession] = {}

    def encode(self, view: View, cancelled: Callable[[], bool] = bool) -> np.ndarray | None:
        """The embeddings (tokens, hidden), unless it is `cancelled` after any block."""
        device, tokens, group = self.device, view.rows * view.columns, self._vision.merge**2
        width, capacity = self._fit(tokens)
        calls, inputs = list[dict[str, Buffer]](), patches(view, self._vision)
        shared = {"absent": device.allocate((np.arange(capacity * group) >= tokens * group).astype(np.float32))}
        for start in range(0, tokens, width):
            taken = np.arange(start, start + width, dtype=np.int32)
            own = {name: device.allocate(x.take(taken, 0, mode="clip")) for name, x in inputs.items()}
            own["rows"] = device.allocate(taken[:, None] * group + np.arange(group, dtype=np.int32))
            self._run("patch", 0, own, shared)
            own["stream"] = own.pop("embedded")
            calls.append(own)
        for block in range(self._vision.depth):
            for role in ("project", "mix"):
                for own in calls:
                    self._run(role, block, own, shared)
            if (block + 1) % self._steps == 0:
                device.read(calls[-1]["places"])  # or a GPU would queue it all, past any cancellation
            if cancelled():
                return None
        for own in calls:
            self._run("merge", 0, own, shared)
        return finite(np.concatenate([device.read(own["embeddings"]) for own in calls])[:tokens])

    def error(self) -> float:
        """The relative error of the embeddings of the self-test's picture."""
        embeddings = self.encode(probe(self._vision))
        assert embeddings is not None
        wanted = np.array(Expected.read(self.device.bundle).picture)
        return float((np.linalg.norm(sample(embeddings) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max())

    def _fit(self, tokens: int) -> tuple[int, int]:
        """The tokens of a call, and of the caches. A GPU compiles its graphs for each pair, so it gets few."""
        if self.program.padded:
            capacity = max(2 * WIDEST_CALL, 1 << (tokens - 1).bit_length())
            width = min(self._steps * min(WIDEST_CALL, LOGITS // capacity), capacity // 2)
        else:
            calls = math.ceil(tokens / min(WIDEST_CALL, LOGITS // tokens))
            width = math.ceil(tokens / calls)
            capacity = calls * width
        if (sizes := {"tokens": width, "context": capacity * self._vision.merge**2}) != self._sizes:
            self._sizes, self._sessions = sizes, {}
        return width, capacity

    def _run(self, role: Role, block: int, own: dict[str, Buffer], shared: dict[str, Buffer]) -> None:
        """All calls share the caches, which are written in place, and a spare buffer that swaps with their stream."""
        if role not in self._sessions:
            if (graph := self.program.graph(role)) is None:
                raise DeltaportError(f"the bundle's manifest lists no graph {role}")
            self._sessions[role] = self.device.session(self.program, graph, self._sizes)
        session = self._sessions[role]

        def buffer(declared: ort.NodeArg) -> Buffer:
            name = declared.name.removeprefix("next.")
            if isinstance(port := self.program.ports.get(name), Weight):
                tensor = port.tensor.replace(f"{BLOCKS}0.", f"{BLOCKS}{block}.")
                return self.device.weight(port.model_copy(update={"tensor": tensor}), *layout_of(declared, 0))
            if name in _SHARED:
                return owned(self.device.zeros, shared, name, declared, self._sizes["context"])
            owner = shared if declared.name == "next.stream" else own
            return owned(self.device.empty, owner, declared.name, declared, self._sizes["tokens"])

        outputs = {declared.name: buffer(declared) for declared in session.get_outputs()}
        self.device.run(session, {declared.name: buffer(declared) for declared in session.get_inputs()}, outputs)
        if role == "mix":
            own["stream"], shared["next.stream"] = shared["next.stream"], own["stream"]
