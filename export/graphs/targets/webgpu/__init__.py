"""WebGPU's programs. It runs one dispatch for each node, so they use as few nodes as they can."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx.parser
import torch

from export.graphs.builder import OPSET
from export.graphs.experts.gathered import gathered
from export.graphs.target import Key, Target
from export.graphs.targets.webgpu import attention, lowerings, rewrites, rules


def _anchor_graph() -> onnx.ModelProto:
    """Never run: a session on it keeps the device alive, which one without nodes would not."""
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {OPSET}]> anchor (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
    )


def _numbers_graph(count: int) -> onnx.ModelProto:
    """Fills a small buffer without an upload. Each number starts a `Range` of one, as a parameter of its kernel."""
    text = f"""
        <ir_version: 8, opset_import: ["": {OPSET}]>
        numbers ({"".join(f"float number{i}, " for i in range(count))} int64[rank] shape)
            => (float[] as_float32, int32[] as_int32) <float one = {{1}}, float far = {{{2**24}}}>
        {{
            {" ".join(f"range{i} = Range(number{i}, far, far)" for i in range(count))}
            joined = Concat<axis = 0>({", ".join(f"range{i}" for i in range(count))})
            shaped = Reshape(joined, shape)
            as_float32 = Mul(shaped, one)
            as_int32 = Cast<to = {onnx.TensorProto.INT32}>(shaped)
        }}"""
    return onnx.shape_inference.infer_shapes(onnx.parser.parse_model(text))


_OWN_GRAPHS: dict[Key, Callable[[], onnx.ModelProto]] = {
    ("anchor", None): _anchor_graph,
    **{("numbers", count): partial(_numbers_graph, count) for count in (1, 6, 18)},  # a `count`, and narrow `ids`
}
_PORTABLE = Target(
    "webgpu",
    widths=(1, 3, 16, 64, 256, 512),  # `MatMulNBits` takes a kernel for prompts from 4 rows on
    products=torch.float16,
    two_bits=(),
    lowerings=lowerings.PORTABLE,
    deep_attention=attention.attend_deep,
    stream=lowerings.half_stream,
    experts=gathered,
    candidates=lambda logits, vocabulary, k: lowerings.top(logits[:, :vocabulary], k),
    leaps=True,
    own_graphs=_OWN_GRAPHS,
    rewrites=(rewrites.fuse_residual_norms, rewrites.activate_before_splitting, rewrites.end_in_kernels),
    faults=rules.portable_faults,
    optional=True,
)
TARGETS = {
    "webgpu-fused": replace(_PORTABLE, onnxruntime=(1, 30), lowerings=lowerings.FUSED, faults=rules.fused_faults),
    "webgpu": _PORTABLE,
    "webgpu-plain": replace(
        _PORTABLE,
        speculates=False,
        leaps=False,
        deep_attention=None,
        widths=(1, 16, 64),
        products=torch.float32,
        halves=False,  # so that it also serves a GPU without float16
        stream=torch.Tensor.float,
    ),
}
