"""The CPU provider. One session serves every size, because each would repack the weights for itself."""

import platform
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnxruntime as ort
import psutil

from runtime.bundle import WEIGHTS, Bundle, Graph, Program
from runtime.bundle.vision import TOWER
from runtime.providers.adapters import Adapter
from runtime.providers.device import Buffer, Device, Wishes

_SMALL = 1 << 20


@dataclass(frozen=True, eq=False)
class _HostBuffer(Buffer):
    array: np.ndarray


class Cpu(Device):
    provider, label = "cpu", "the CPU"
    exclusive = nullcontext()

    def __init__(self, bundle: Bundle, wishes: Wishes) -> None:
        super().__init__(bundle, wishes)
        self.adapter = Adapter(
            0, "CPU", f"{platform.node()} {platform.machine()}", 0, psutil.virtual_memory().available
        )
        self._sessions: dict[str, ort.InferenceSession] = {}

    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        if graph.file not in self._sessions:
            options = ort.SessionOptions()
            options.intra_op_num_threads = self.wishes.threads or 0
            # In the order of tracing. The default order leaves states for last, and holds their inputs until then.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            for name, value in self._unpacked.items():
                options.add_initializer(name, value)
            self.bundle.file(WEIGHTS)  # which the graph refers to
            # Each session has its own threads, which must not spin while another session works.
            config = {"session.force_spinning_stop": 1}
            self._sessions[graph.file] = self._open(graph.file, options, ["CPUExecutionProvider"], **config)
        return self._sessions[graph.file]

    @cached_property
    def _unpacked(self) -> dict[str, ort.OrtValue]:
        """ONNX Runtime copies the matrices as it repacks them. It would map the rest, and crash on a changed file."""
        stored = self.bundle.manifest.tensors.items()
        tensors = [(name, tensor) for name, tensor in stored if ".experts." not in name and not name.startswith(TOWER)]
        names = [name for name, tensor in tensors if name.endswith(".zeros") and len(tensor.shape) == 2]
        names += [name for name, tensor in tensors if tensor.dtype == "float32" and tensor.nbytes < _SMALL]
        names += [name for name, tensor in tensors if tensor.dtype == "int32"]
        return {name: ort.OrtValue.ortvalue_from_numpy(np.array(self.bundle.tensor(name))) for name in names}

    def allocate(self, array: np.ndarray) -> Buffer:
        array = np.require(array, requirements="W")  # a copy of what is mapped, which would crash on a changed file
        return _HostBuffer(ort.OrtValue.ortvalue_from_numpy(array), array.shape, array.dtype.name, array)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        self.read(buffer)[tuple(map(slice, array.shape))] = array

    def read(self, buffer: Buffer) -> np.ndarray:
        assert isinstance(buffer, _HostBuffer)
        return buffer.array

    def close(self) -> None:
        super().close()
        self._sessions.clear()
