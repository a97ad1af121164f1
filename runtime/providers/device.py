"""What the engine needs of a provider: sessions, and buffers that stay on its device."""

import gzip
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import count
from threading import RLock
from typing import ClassVar

import numpy as np
import onnxruntime as ort

from runtime.bundle import Bundle, Graph, Program, Provider, Role
from runtime.bundle.ports import Weight
from runtime.bundle.weights import read_weight
from runtime.errors import DeltaportError
from runtime.providers.adapters import Adapter

ort.disable_telemetry_events()
ort.set_default_logger_severity(3)  # Errors only. The GPU providers warn of settings that they themselves repeat.

VERSION = tuple(map(int, re.findall(r"\d+", ort.__version__)[:3]))
"""Of the installed ONNX Runtime."""
UNRECORDED = -1


@dataclass(frozen=True)
class Wishes:
    adapter: int | str | None = None
    """A GPU's index, or a part of its name."""
    threads: int | None = None
    speculate: bool = True


@dataclass(frozen=True, eq=False)
class Buffer:
    value: ort.OrtValue
    shape: tuple[int, ...]
    dtype: str


class _FixedBinding(ort.IOBinding):
    """Before each replay, ONNX Runtime 1.30 checks in Python that no buffer was rebound, which takes 1 ms at 4B."""

    def _validate_capture_bindings(self) -> None:
        pass

    def _capture_signature(self) -> None:
        pass


class Device(ABC):
    """Finding a device starts nothing on it. The constructor raises `DeltaportError` if there is none."""

    provider: ClassVar[Provider]
    label: ClassVar[str]
    """The provider's name in a sentence."""
    exclusive: ClassVar[AbstractContextManager[object]] = RLock()
    """Held for all work on a GPU. A process's sessions share one queue, and two threads in DirectML's crash it."""
    adapter: Adapter

    def __init__(self, bundle: Bundle, wishes: Wishes) -> None:
        self.bundle, self.wishes = bundle, wishes
        self._weights: dict[tuple[object, ...], Buffer] = {}
        self._recordings = count(1)

    @property
    def programs(self) -> dict[str, Program]:
        """Those that the installed ONNX Runtime can load on this device, best first."""
        programs = self.bundle.manifest.programs.items()
        return {name: p for name, p in programs if p.provider == self.provider and p.onnxruntime <= VERSION}

    @property
    def software(self) -> list[str]:
        """The versions of all that stands between a graph and the hardware."""
        return [ort.__version__, self.adapter.driver]

    @abstractmethod
    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        """A session that serves at least these `sizes` of "tokens" and "context". Without any, it serves all."""

    @abstractmethod
    def allocate(self, array: np.ndarray) -> Buffer:
        """A buffer that starts as `array`, which the caller gives up."""

    @abstractmethod
    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        """Fills a buffer. If `array` is smaller, it fills the start of each axis and the rest is unspecified."""

    @abstractmethod
    def read(self, buffer: Buffer) -> np.ndarray:
        """The buffer's contents, valid until the buffer is next written."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        return self.allocate(np.zeros(shape, dtype))

    def empty(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        """A buffer for a graph to fill."""
        return self.allocate(np.empty(shape, dtype))

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.write(target, self.read(source))

    def resize(self, program: Program, caches: Mapping[str, Buffer], rows: int, kept: int) -> dict[str, Buffer]:
        """The same caches with another number of `rows`, of which the first `kept` stay as they are."""
        if (graph := program.graph("resize")) is None:
            return {name: self._resized_on_host(cache, rows, kept) for name, cache in caches.items()}
        session = self.session(program, graph, {})
        sources = self.allocate(np.arange(rows, dtype=np.int32) % max(kept, 1))  # the others need only be finite
        return {
            name: self._compute(session, {"cache": cache, "sources": sources}, _with_rows(cache, rows), cache.dtype)
            for name, cache in caches.items()
        }

    def weight(self, port: Weight, shape: tuple[int, ...], dtype: str) -> Buffer:
        """The one copy that all graphs share."""
        if (port, shape, dtype) not in self._weights:
            self._weights[port, shape, dtype] = self.allocate(read_weight(self.bundle, port, shape, dtype))
        return self._weights[port, shape, dtype]

    def records(self, tokens: int) -> bool:
        """Whether the first run of a call of this width is recorded, and the later ones replay that."""
        return False

    def bind(
        self, session: ort.InferenceSession, tokens: int, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
    ) -> Callable[[], None]:
        """A call on fixed buffers."""
        recording = next(self._recordings) if self.records(tokens) else UNRECORDED
        run = partial(session.run_with_iobinding, binding_of(session, inputs, outputs), run_options(recording))
        return self._replaying(session, recording, run)

    def run(self, session: ort.InferenceSession, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        """A single call, which is not recorded."""
        session.run_with_iobinding(binding_of(session, inputs, outputs), run_options(UNRECORDED))

    def close(self) -> None:
        """Lets go of whatever holds weights."""
        self._weights.clear()

    @classmethod
    def free_after(cls, owner: object, held: object) -> None:
        """Keeps what holds buffers until its `owner` is gone, and then lets go of it between two steps."""

        def free(box: list[object]) -> None:
            with cls.exclusive:
                box.clear()

        weakref.finalize(owner, free, [held]).atexit = False

    def _resized_on_host(self, cache: Buffer, rows: int, kept: int) -> Buffer:
        array = np.zeros(_with_rows(cache, rows), cache.dtype)
        if kept:
            array[:, :, :kept] = self.read(cache)[:, :, :kept]
        return self.allocate(array)

    def _compute(
        self, session: ort.InferenceSession, inputs: Mapping[str, Buffer], shape: tuple[int, ...], dtype: str
    ) -> Buffer:
        """Runs a graph once, unrecorded, and gives its `result` in a new buffer."""
        self.run(session, inputs, {"result": (result := self.empty(shape, dtype))})
        return result

    def _replaying(self, session: ort.InferenceSession, recording: int, run: Callable[[], None]) -> Callable[[], None]:
        """As a rule, the session sees to that itself."""
        return run

    def _file(self, role: Role) -> str:
        """A graph that belongs to the provider, and is the same in all its programs."""
        for program in self.programs.values():
            if graph := program.graph(role):
                return graph.file
        raise DeltaportError(f"the bundle has no graphs for {self.label}")

    def _open(
        self, file: str, options: ort.SessionOptions, providers: list[object] | None = None, **config: int
    ) -> ort.InferenceSession:
        options.log_severity_level = 4  # errors arrive as exceptions
        for key, value in config.items():
            options.add_session_config_entry(key, str(value))
        path = self.bundle.file(file)
        graph = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path
        return ort.InferenceSession(graph, options, providers, enable_fallback=0)


def binding_of(
    session: ort.InferenceSession, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]
) -> ort.IOBinding:
    binding = _FixedBinding(session)
    for name, buffer in inputs.items():
        binding.bind_ortvalue_input(name, buffer.value)
    for name, buffer in outputs.items():
        binding.bind_ortvalue_output(name, buffer.value)
    return binding


def run_options(recording: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(recording))
    return options


def _with_rows(cache: Buffer, rows: int) -> tuple[int, ...]:
    return *cache.shape[:2], rows, cache.shape[3]


def filling(buffer: Buffer, array: np.ndarray) -> np.ndarray:
    """`array` in the buffer's type and shape. The rest is zeros, because a stale NaN would survive masking."""
    if array.shape != buffer.shape:
        array = np.pad(array, [(0, size - given) for size, given in zip(buffer.shape, array.shape, strict=True)])
    return np.ascontiguousarray(array, buffer.dtype)
