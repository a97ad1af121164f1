"""The WebGPU provider, a plug-in that runs on Direct3D 12, Vulkan or Metal. docs/webgpu.md has its rules."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module, metadata
from types import ModuleType
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import onnxruntime as ort

from runtime.bundle import Bundle, Graph, Program
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.errors import DeltaportError
from runtime.providers import replays
from runtime.providers.adapters import choose_adapter, list_adapters
from runtime.providers.adapters.dxgi import has_shader_model_6
from runtime.providers.device import UNRECORDED, VERSION, Buffer, Device, Wishes, filling, run_options

_REPLAYS = VERSION >= (1, 30) or replays.NEEDED
"""1.30 is the oldest ONNX Runtime that we saw replay a plug-in's recordings by itself."""
_BACKEND = {"win32": {"dawnBackendType": "D3D12"}, "linux": {"dawnBackendType": "Vulkan"}}.get(sys.platform, {})
_SETTINGS = {
    "powerPreference": "high-performance",  # the order that `Adapter.rank` counts in
    "enableGraphCapture": "1",  # also without recordings, or attention would read its length back in mid-call
    "enableInt64": "1",
    "preferredLayout": "NCHW",
    "validationMode": "disabled",
    "maxNumPendingDispatches": "48",  # fewer start a prompt sooner, and more decode faster
    "storageBufferCacheMode": "simple",  # the default rounds each weight up to one of a few sizes
}
_REGISTRATION = "deltaport-webgpu"


class _PlugIn:
    """A process has one WebGPU device. It keeps freed buffers for reuse, until the plug-in is unloaded."""

    def __init__(self) -> None:
        self.users: WeakSet[object] = WeakSet()
        """The sessions and buffers that need it."""
        self._loaded = False

    def device(self) -> ort.OrtEpDevice:
        """Stands for the provider as a whole. Which GPU it takes is a setting."""
        package = _package()
        if not self._loaded and all(device.ep_name != package.get_ep_name() for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(_REGISTRATION, package.get_library_path())
            self._loaded = True
        for device in ort.get_ep_devices():
            if device.ep_name == package.get_ep_name():
                return device
        raise DeltaportError("its plug-in finds no GPU")

    def unload_if_idle(self) -> None:
        if self._loaded:
            gc.collect()
        if self._loaded and not self.users:
            ort.unregister_execution_provider_library(_REGISTRATION)
            self._loaded = False


_PLUG_IN = _PlugIn()


def _package() -> ModuleType:
    try:
        return import_module("onnxruntime_ep_webgpu")
    except ImportError:
        raise DeltaportError("the package onnxruntime-ep-webgpu is not installed") from None


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """As it starts on Direct3D 12, the plug-in prints a line, which would end up in a program's piped output."""
    with ExitStack() as undo:
        with suppress(OSError):  # a program without a console has neither stream
            undo.callback(os.close, kept := os.dup(1))
            undo.callback(os.dup2, kept, 1)
            os.dup2(2, 1)
        yield


class _Numbers:
    """Writes a few whole numbers through a graph. An upload allocates a buffer, which takes ten times as long."""

    def __init__(self, session: ort.InferenceSession, count: int) -> None:
        self._session, self._options = session, run_options(UNRECORDED)
        self._binding, self._numbers = session.io_binding(), np.zeros(count, np.float32)
        for place in range(count):
            self._binding.bind_cpu_input(f"number{place}", self._numbers[place, ...])

    def write(self, buffer: Buffer, numbers: np.ndarray) -> None:
        self._numbers[:], shape = numbers.ravel(), np.array(buffer.shape, np.int64)
        self._binding.bind_cpu_input("shape", shape)
        self._binding.bind_ortvalue_output(f"as_{buffer.dtype}", buffer.value)
        self._session.run_with_iobinding(self._binding, self._options)
        self._binding.clear_binding_outputs()


class WebGpu(Device):
    provider, label = "webgpu", "WebGPU"

    def __init__(self, bundle: Bundle, wishes: Wishes) -> None:
        super().__init__(bundle, wishes)
        self.adapter = choose_adapter(list_adapters(), wishes.adapter)
        self._anchor: ort.InferenceSession | None = None
        self._numbers: dict[int, _Numbers] = {}
        self._replayers: WeakKeyDictionary[ort.InferenceSession, replays.Replayer] = WeakKeyDictionary()
        _package()

    @property
    def software(self) -> list[str]:
        return [*super().software, metadata.version("onnxruntime-ep-webgpu")]

    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        self._start()
        return self._session(graph.file)

    def records(self, tokens: int) -> bool:
        """A recording keeps its scratch memory. Wide calls gain little from one, and without it they share theirs."""
        return _REPLAYS and tokens < VERIFY_WIDTH

    def allocate(self, array: np.ndarray) -> Buffer:
        self.write(buffer := self.empty(array.shape, array.dtype.name), array)
        return buffer

    def empty(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        self._start()
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, np.dtype(dtype), "gpu", 0, vendor_id=0)
        _PLUG_IN.users.add(buffer := Buffer(value, shape, dtype))
        return buffer

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        filled = filling(buffer, array)
        if array.dtype.kind == "i" and filled.size in self._numbers:
            self._numbers[filled.size].write(buffer, filled)
        else:
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(filled)], [buffer.value])

    def read(self, buffer: Buffer) -> np.ndarray:
        array = np.empty(buffer.shape, buffer.dtype)
        ort.copy_tensors([buffer.value], [ort.OrtValue.ortvalue_from_numpy(array)])
        return array

    def copy(self, source: Buffer, target: Buffer) -> None:
        ort.copy_tensors([source.value], [target.value])

    def close(self) -> None:
        super().close()
        self._anchor, self._numbers = None, {}
        _PLUG_IN.unload_if_idle()

    def _replaying(self, session: ort.InferenceSession, recording: int, run: Callable[[], None]) -> Callable[[], None]:
        return partial(self._replayers[session].run, recording, run) if replays.NEEDED and recording > 0 else run

    def _start(self) -> None:
        """The first session picks the adapter, and must come before any buffer."""
        if self._anchor is None:
            if sys.platform == "win32" and not has_shader_model_6(self.adapter.index):  # the plug-in would never return
                raise DeltaportError(f"the driver of {self.adapter.name} lacks shader model 6")
            _PLUG_IN.unload_if_idle()  # frees what an earlier model left
            with _printing_to_stderr() if sys.platform == "win32" else nullcontext():
                self._anchor = self._session(self._file("anchor"))
            graphs = (graph for program in self.programs.values() for graph in program.graphs)
            files = {graph.width: graph.file for graph in graphs if graph.role == "numbers" and graph.width}
            self._numbers = {count: _Numbers(self._session(file), count) for count, file in files.items()}

    def _session(self, file: str) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.enable_mem_pattern = False
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # run what the build checked
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.intra_op_num_threads = 1
        device, settings = _PLUG_IN.device(), {"adapterIndex": str(self.adapter.rank)}
        options.add_provider_for_devices([device], _BACKEND | _SETTINGS | settings)
        start = partial(self._open, file, options, None, **{"session.disable_cpu_ep_fallback": 1})
        if replays.NEEDED:
            session, replayer = replays.with_replayer(device, start)
            self._replayers[session] = replayer
        else:
            session = start()
        _PLUG_IN.users.add(session)
        return session
