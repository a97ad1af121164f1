"""The WebGPU provider, a plug-in that runs on Direct3D 12, Vulkan or Metal. docs/webgpu.md has its rules."""

import sys
from collections.abc import Mapping
from functools import cache, cached_property

import numpy as np
import onnxruntime as ort

from runtime.bundle import Bundle, Graph, Program
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.errors import DeltaportError
from runtime.providers.adapters import choose_adapter, list_adapters
from runtime.providers.device import VERSION, Buffer, Device, Wishes, filling
from runtime.providers.errors import device_errors

_REPLAYS_SINCE = (1, 30)
"""The oldest ONNX Runtime that we saw replay a plug-in's recordings."""
_BACKEND = {"win32": {"dawnBackendType": "D3D12"}, "linux": {"dawnBackendType": "Vulkan"}}.get(sys.platform, {})
_SETTINGS = {
    "powerPreference": "high-performance",  # the order that `Adapter.rank` counts in
    "enableInt64": "1",
    "preferredLayout": "NCHW",
    "validationMode": "disabled",
    "maxNumPendingDispatches": "64",
    "storageBufferCacheMode": "simple",  # the default rounds each weight up to one of a few sizes
}


@cache
def _plug_in() -> ort.OrtEpDevice:
    """Stands for the provider as a whole. Which GPU it takes is a setting."""
    try:
        import onnxruntime_ep_webgpu as plug_in
    except ImportError:
        raise DeltaportError("the package onnxruntime-ep-webgpu is not installed") from None
    if all(device.ep_name != plug_in.get_ep_name() for device in ort.get_ep_devices()):
        with device_errors():
            ort.register_execution_provider_library("deltaport-webgpu", plug_in.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == plug_in.get_ep_name():
            return device
    ort.unregister_execution_provider_library("deltaport-webgpu")
    raise DeltaportError("the plug-in finds no GPU")


class WebGpu(Device):
    provider, label = "webgpu", "WebGPU"

    def __init__(self, bundle: Bundle, wishes: Wishes) -> None:
        super().__init__(bundle, wishes)
        self.adapter = choose_adapter(list_adapters(), wishes.adapter)

    @property
    def software(self) -> list[str]:
        return [*super().software, _plug_in().ep_metadata["version"]]

    def session(self, program: Program, graph: Graph, sizes: Mapping[str, int]) -> ort.InferenceSession:
        # A recording keeps its scratch memory. Wide calls gain nothing from one, and without it they share theirs.
        return self._session(graph.file, records=VERSION >= _REPLAYS_SINCE and sizes["tokens"] <= VERIFY_WIDTH)

    def allocate(self, array: np.ndarray) -> Buffer:
        assert self._anchor
        value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, "gpu", 0, vendor_id=0)
        self.write(buffer := Buffer(value, array.shape, array.dtype.name), array)
        return buffer

    def write(self, buffer: Buffer, array: np.ndarray) -> None:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(filling(buffer, array))], [buffer.value])

    def read(self, buffer: Buffer) -> np.ndarray:
        array = np.empty(buffer.shape, buffer.dtype)
        ort.copy_tensors([buffer.value], [ort.OrtValue.ortvalue_from_numpy(array)])
        return array

    @cached_property
    def _anchor(self) -> ort.InferenceSession:
        """A process has one WebGPU device. Its first session picks the adapter, and must outlive the buffers."""
        return self._session(self._file("anchor"), records=False)

    def _session(self, file: str, records: bool) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.enable_mem_pattern = False
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # run what the build checked
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.intra_op_num_threads = 1
        settings = {"adapterIndex": str(self.adapter.rank), "enableGraphCapture": str(int(records))}
        options.add_provider_for_devices([_plug_in()], _BACKEND | _SETTINGS | settings)
        return self._open(file, options, None, **{"session.disable_cpu_ep_fallback": 1})
