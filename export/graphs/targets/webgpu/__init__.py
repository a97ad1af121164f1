"""WebGPU's programs. It runs one dispatch for each node, so they use as few nodes as they can."""

from dataclasses import replace

import onnx.parser
import torch

from export.graphs.builder import OPSET
from export.graphs.experts.gathered import gathered
from export.graphs.target import Target
from export.graphs.targets.webgpu import lowerings, rewrites, rules


def _anchor_graph() -> onnx.ModelProto:
    """Never run: a session on it keeps the device alive, which one without nodes would not."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {OPSET}]> anchor (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
    )


_PORTABLE = Target(
    "webgpu",
    widths=(1, 3, 16, 64, 256, 512),  # `MatMulNBits` takes a kernel for prompts from 4 rows on
    products=torch.float16,
    lowerings=lowerings.PORTABLE,
    stream=lowerings.half_stream,
    experts=gathered,
    candidates=lambda logits, vocabulary, k: lowerings.top(logits[:, :vocabulary], k),
    leaps=True,
    own_graphs={"anchor": _anchor_graph},
    rewrites=(rewrites.fuse_residual_norms, rewrites.activate_before_splitting, rewrites.end_in_kernels),
    faults=rules.portable_faults,
    optional=True,
)
TARGETS = {
    "webgpu-fused": replace(_PORTABLE, onnxruntime=(1, 30), lowerings=lowerings.FUSED, faults=rules.fused_faults),
    "webgpu": _PORTABLE,
    "webgpu-plain": replace(
        _PORTABLE, speculates=False, leaps=False, widths=(1, 16, 64), products=torch.float32, stream=torch.Tensor.float
    ),
}
