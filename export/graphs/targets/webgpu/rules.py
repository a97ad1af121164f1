"""Checks, on any platform, that WebGPU will take a graph whole. Found with plug-in 0.6."""

from collections.abc import Iterator, Mapping

import onnx
from onnx import helper

_FLOATS = frozenset({"float16", "float32"})
_SHORT, _LONG = _FLOATS | {"int32"}, _FLOATS | {"int32", "int64"}
_GROUPS = {
    _FLOATS: "Abs Conv Cos Erf Exp FastGelu Floor GatherElements Gelu Gemm GroupQueryAttention "
    "LayerNormalization Log MatMul MatMulNBits Neg QuickGelu Range Reciprocal Relu RotaryEmbedding ScatterElements "
    "Sigmoid SimplifiedLayerNormalization Sin SkipSimplifiedLayerNormalization Slice Softmax Softplus Sqrt Tanh TopK",
    _SHORT: "ArgMax CumSum Identity Pad Pow ReduceMax ReduceMean ReduceMin Split Transpose",
    _LONG: "Add Clip Concat Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul ReduceSum Sub Tile Where",
    _LONG | {"uint8", "bool"}: "Cast Expand Gather Reshape",
}
PORTABLE_KERNELS = {op: types for types, ops in _GROUPS.items() for op in ops.split()}
"""For each operator, the types of the data that it takes. ONNX Runtime 1.24.4 knows them all."""
FUSED_KERNELS = dict.fromkeys(
    ("CausalConvWithState", "GatedRMSNorm", "LinearAttention", "LinearAttentionGate"), _FLOATS
)


def portable_faults(model: onnx.ModelProto) -> Iterator[str]:
    return _faults(model.graph, PORTABLE_KERNELS)


def fused_faults(model: onnx.ModelProto) -> Iterator[str]:
    return _faults(model.graph, PORTABLE_KERNELS | FUSED_KERNELS)


def _faults(graph: onnx.GraphProto, kernels: Mapping[str, frozenset[str]]) -> Iterator[str]:
    values = {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}
    types = {name: value.elem_type for name, value in values.items()} | {t.name: t.data_type for t in graph.initializer}
    ranks = {name: len(value.shape.dim) for name, value in values.items()}
    for node in graph.node:
        op, data = node.op_type, node.input[node.op_type == "Where"]
        if op not in kernels:
            yield f"WebGPU has no kernel for {op}"
        elif (dtype := helper.tensor_dtype_to_np_dtype(types[data]).name) not in kernels[op]:
            yield f"WebGPU's {op} does not take {dtype}"
        elif op == "SimplifiedLayerNormalization" and ranks.get(node.input[1], 1) > 1:
            yield f"WebGPU's {op} takes no weight for each head"
