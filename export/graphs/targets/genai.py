"""The one graph of the genai format. Other programs run it, on the CPU or on WebGPU, with settings of their own."""

from dataclasses import replace

import onnx

from export.graphs.decoder import name_lengths
from export.graphs.targets import cpu
from export.graphs.targets.webgpu import rewrites

_CPU = cpu.TARGETS["cpu-fused"]
TARGET = replace(
    _CPU,
    speculates=False,
    # The CPU's own `index_select` reads a shape on the host, which rules out WebGPU's graph capture.
    lowerings={name: each for name, each in _CPU.lowerings.items() if name != "index_select"},
    rewrites=(rewrites.end_in_kernels, name_lengths),
)


def runs_on(version: tuple[int, ...], model: onnx.ModelProto) -> bool:
    """Whether that ONNX Runtime has the graph's operators. Only the scan is a recent one."""
    return TARGET.onnxruntime <= version or all(node.op_type != "LinearAttention" for node in model.graph.node)
