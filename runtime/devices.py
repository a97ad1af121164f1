"""ONNX Runtime sessions and buffers on the CPU and on DirectML."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import onnxruntime as ort
from onnxruntime import OrtValue

from runtime.adapters import Adapter
from runtime.bundle import Bundle
from runtime.errors import DeltaportError

ort.disable_telemetry_events()

NUMPY_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(int32)": "int32"}

_OUT_OF_MEMORY = "out of memory. Lower --context, close other programs, or build a smaller bundle with --max-size"
_DEVICE_LOST = (
    "Windows reset the GPU. Update its driver, close other programs that use it and lower --context, "
    "or use --provider cpu"
)
_CAUSES = {
    **dict.fromkeys(("8007000E", "887A0004", "BAD ALLOC", "BAD_ALLOC", "FAILED TO ALLOCATE"), _OUT_OF_MEMORY),
    **dict.fromkeys(("887A0005", "887A0006", "887A0007", "887A0020"), _DEVICE_LOST),
}


class DeviceError(DeltaportError):
    """ONNX Runtime could not load or run a graph."""


@contextmanager
def device_errors() -> Iterator[None]:
    """Turns ONNX Runtime's exceptions, which share no base class, into advice."""
    try:
        yield
    except DeltaportError:
        raise
    except MemoryError:
        raise DeviceError(_OUT_OF_MEMORY) from None
    except Exception as error:
        if isinstance(error, UnicodeDecodeError):  # Windows words its errors in the local code page
            text = error.object.decode("ascii", "replace")
        elif isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime"):
            text = str(error)
        else:
            raise
        known = (advice for code, advice in _CAUSES.items() if code in text.upper())
        raise DeviceError(next(known, f"ONNX Runtime failed: {' '.join(text.split())}")) from error


def cpu_operators() -> set[str]:
    return {kernel.op_name for kernel in ort.capi._pybind_state.get_all_opkernel_def()}


class Device(ABC):
    provider: str
    name: str
    driver: str
    static: bool
    """Whether a session serves one number of tokens and one size of cache only."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    @abstractmethod
    def session(self, file: str, sizes: Mapping[str, int]) -> ort.InferenceSession: ...

    @abstractmethod
    def allocate(self, array: np.ndarray) -> OrtValue:
        """A buffer that starts as `array`, which the caller gives up."""

    @abstractmethod
    def write(self, buffer: OrtValue, array: np.ndarray) -> None:
        """Fills a buffer. If `array` is smaller, it fills the start of each axis and the rest is unspecified."""

    @abstractmethod
    def read(self, buffer: OrtValue) -> np.ndarray:
        """The buffer's contents, valid until the buffer is next written."""

    def close(self) -> None:  # noqa: B027
        """Lets go of whatever holds weights."""

    def _open(self, file: str, options: ort.SessionOptions, provider: object, **config: int) -> ort.InferenceSession:
        options.log_severity_level = 4  # errors arrive as exceptions
        for key, value in config.items():
            options.add_session_config_entry(key, str(value))
        return ort.InferenceSession(self.bundle.folder / file, options, providers=[provider], enable_fallback=0)


class Cpu(Device):
    provider, name, static = "cpu", "CPU", False

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        super().__init__(bundle)
        self.threads, self.driver = threads or 0, f"{platform.node()} {platform.machine()}"
        self._sessions: dict[str, ort.InferenceSession] = {}

    def session(self, file: str, sizes: Mapping[str, int]) -> ort.InferenceSession:
        if file not in self._sessions:
            options = ort.SessionOptions()
            options.intra_op_num_threads = self.threads
            # In the order of tracing. The default order leaves states for last, and holds their inputs until then.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            # Each session has its own threads, which must not spin while another session works.
            config = {"session.force_spinning_stop": 1}
            self._sessions[file] = self._open(file, options, "CPUExecutionProvider", **config)
        return self._sessions[file]

    def close(self) -> None:
        self._sessions.clear()

    def allocate(self, array: np.ndarray) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(array)

    def write(self, buffer: OrtValue, array: np.ndarray) -> None:
        self.read(buffer)[tuple(map(slice, array.shape))] = array

    def read(self, buffer: OrtValue) -> np.ndarray:
        return buffer._numpy_obj


class DirectML(Device):
    """Every buffer is made and copied by a session, because Python's own device values always live on adapter 0."""

    provider, static = "dml", True

    def __init__(self, bundle: Bundle, adapter: Adapter) -> None:
        super().__init__(bundle)
        self.adapter, self.name, self.driver = adapter, adapter.name, adapter.driver
        self._provider = "DmlExecutionProvider", {"device_id": adapter.index}

    def session(self, file: str, sizes: Mapping[str, int]) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.enable_mem_pattern = False
        for symbol, size in sizes.items():
            options.add_free_dimension_override_by_name(symbol, size)
        config = {"session.disable_cpu_ep_fallback": 1, "ep.dml.enable_graph_capture": 1}
        return self._open(file, options, self._provider, **config, **{"ep.dml.disable_memory_arena": 1})

    @cached_property
    def _transfer(self) -> ort.InferenceSession:
        """A graph without nodes, whose outputs are its inputs. Without the arena, sizes are not rounded up."""
        file = next(p.graphs["transfer"] for p in self.bundle.manifest.programs.values() if p.provider == "dml")
        return self._open(file, ort.SessionOptions(), self._provider, **{"ep.dml.disable_memory_arena": 1})

    def allocate(self, array: np.ndarray) -> OrtValue:
        binding = self._transfer.io_binding()
        binding.bind_cpu_input(array.dtype.name, array)
        binding.bind_output(array.dtype.name, "dml")
        self._transfer.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    def write(self, buffer: OrtValue, array: np.ndarray) -> None:
        shape, dtype = tuple(buffer.shape()), NUMPY_TYPES[buffer.data_type()]
        if array.shape != shape:  # the rest is zeros, because a stale NaN would survive masking
            array = np.pad(array, [(0, size - given) for size, given in zip(shape, array.shape, strict=True)])
        binding = self._transfer.io_binding()
        binding.bind_cpu_input(dtype, np.ascontiguousarray(array, dtype))
        binding.bind_ortvalue_output(dtype, buffer)
        self._transfer.run_with_iobinding(binding)

    def read(self, buffer: OrtValue) -> np.ndarray:
        binding = self._transfer.io_binding()
        binding.bind_ortvalue_output("float32", buffer)
        return binding.copy_outputs_to_cpu()[0]
