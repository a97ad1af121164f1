"""The DirectML provider. docs/directml.md has the rules that it follows."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnxruntime as ort

from runtime.bundle import Bundle, Graph, Program
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.errors import DeltaportError
from runtime.providers.adapters import choose_adapter, list_adapters
from runtime.providers.device import Buffer, Device, Wishes, binding_of, filling

_NAME = "DmlExecutionProvider"
_EXACT_SIZES = {"ep.dml.disable_memory_arena": 1}


class DirectML(Device):
    """Every buffer is made and copied by a session, because Python's own device values always live on adapter 0."""

    provider, label = "dml", "DirectML"

    def __init__(self, bundle: Bundle, wishes: Wishes) -> None:
        super().__init__(bundle, wishes)
        if _NAME not in ort.get_available_providers():
            raise DeltaportError(
                "this ONNX Runtime has no DirectML provider, which needs onnxruntime-directml on Windows"
            )
        self.adapter = choose_adapter(list_adapters(), wishes.adapter)
        self._makers: dict[str, ort.InferenceSession] = {}

    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        if not sizes:
            return self._unrecorded(graph.file)
        options = ort.SessionOptions()
        options.enable_mem_pattern = False
        for symbol, size in sizes.items():
            options.add_free_dimension_override_by_name(symbol, size)
        settings = {"device_id": self.adapter.index, "disable_metacommands": not program.vendor_kernels}
        config = {"session.disable_cpu_ep_fallback": 1, "ep.dml.enable_graph_capture": 1}
        # The arena rounds scratch memory up to a power of two, but lets all recordings of a graph share it.
        recorded_once = (graph.width or 0) > VERIFY_WIDTH or graph.role == "head"
        return self._open(graph.file, options, [(_NAME, settings)], **config, **_EXACT_SIZES if recorded_once else {})

    def records(self, tokens: int) -> bool:
        return True

    @cached_property
    def _transfer(self) -> ort.InferenceSession:
        """A graph without nodes, whose outputs are its inputs."""
        return self._unrecorded(self._file("transfer"))

    def _unrecorded(self, file: str) -> ort.InferenceSession:
        """It stays open, because it must outlive the buffers that it makes."""
        if file not in self._makers:
            provider = _NAME, {"device_id": self.adapter.index}
            self._makers[file] = self._open(file, ort.SessionOptions(), [provider], **_EXACT_SIZES)
        return self._makers[file]

    def _compute(
        self, session: ort.InferenceSession, inputs: Mapping[str, Buffer], shape: tuple[int, ...], dtype: str
    ) -> Buffer:
        binding = binding_of(session, inputs, {})
        binding.bind_output("result", "dml")
        session.run_with_iobinding(binding)
        return Buffer(binding.get_outputs()[0], shape, dtype)

    def allocate(self, array: np.ndarray) -> Buffer:
        binding = self._transfer.io_binding()
        binding.bind_cpu_input(array.dtype.name, array)
        binding.bind_output(array.dtype.name, "dml")
        self._transfer.run_with_iobinding(binding)
        return Buffer(binding.get_outputs()[0], array.shape, array.dtype.name)

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        binding = self._transfer.io_binding()
        binding.bind_cpu_input(buffer.dtype, filling(buffer, array))
        binding.bind_ortvalue_output(buffer.dtype, buffer.value)
        self._transfer.run_with_iobinding(binding)

    def read(self, buffer: Buffer) -> np.ndarray:
        binding = self._transfer.io_binding()
        binding.bind_ortvalue_output("float32", buffer.value)
        return binding.copy_outputs_to_cpu()[0]
