"""Checks, on any platform, that DirectML will take a graph whole and compute it rightly.

kernels-1.24.4.jsonl lists the kernels of the last DirectML wheel that can join a fused graph.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx
from onnx import helper

_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Exp", "Log", "Sqrt", "Cast", "Sigmoid", "Tanh"})


@dataclass(frozen=True)
class Kernel:
    op: str
    domain: str
    since: int
    types: list[str]
    constant_inputs: list[int]
    inputs: int | None
    """The only number of inputs with which the kernel fuses."""


def faults(model: onnx.ModelProto) -> Iterator[str]:
    graph = model.graph
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    types = {info.name: info.type.tensor_type for info in (*graph.input, *graph.value_info, *graph.output)}
    constants = {tensor.name for tensor in graph.initializer}
    makers = {output: node for node in graph.node for output in node.output}
    for node in graph.node:
        for fault in (*_kernel_faults(node, opset, types, constants), *_usage_faults(node, types, makers)):
            yield f"DirectML's {node.op_type} {fault}"


@cache
def _kernels() -> dict[tuple[str, str, int], Kernel]:
    lines = Path(__file__).with_name("kernels-1.24.4.jsonl").read_bytes().splitlines()
    return {(k.domain, k.op, k.since): k for k in (Kernel(**json.loads(line)) for line in lines)}


@cache
def _version(domain: str, op: str, opset: int) -> int:
    return onnx.defs.get_schema(op, opset).since_version if not domain and onnx.defs.has(op, opset) else 1


def _kernel_faults(
    node: onnx.NodeProto, opset: int, types: Mapping[str, onnx.TypeProto.Tensor], constants: set[str]
) -> Iterator[str]:
    kernel = _kernels().get((node.domain, node.op_type, _version(node.domain, node.op_type, opset)))
    if kernel is None:
        yield f"has no fusable kernel at opset {opset}"
        return
    if kernel.inputs not in (None, len(node.input)):
        yield f"fuses only with {kernel.inputs} inputs"
    for index, name in enumerate(node.input):
        if index in kernel.constant_inputs:
            if name and name not in constants:
                yield f"needs a constant as input {index}"
        elif name in types:
            if (dtype := helper.tensor_dtype_to_np_dtype(types[name].elem_type).name) not in kernel.types:
                yield f"does not take {dtype}"
            if any(size.HasField("dim_value") and not size.dim_value for size in types[name].shape.dim):
                yield "reads an empty tensor"


def _usage_faults(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto.Tensor], makers: Mapping[str, onnx.NodeProto]
) -> Iterator[str]:
    """Uses that DirectML accepts, and then fails on or computes wrongly."""
    options = {attribute.name: attribute.i for attribute in node.attribute}
    first = types.get(node.input[0], onnx.TypeProto.Tensor()) if node.input else onnx.TypeProto.Tensor()
    match node.op_type:
        case "MatMul" if any(len(types[name].shape.dim) > 4 for name in node.input if name in types):
            yield "fails above rank 4"
        case "Reshape" if options.get("allowzero"):
            yield "does not resolve -1 with allowzero"
        case "SimplifiedLayerNormalization" if first.elem_type == onnx.TensorProto.FLOAT16:
            yield "is wrong on large float16 activations"
        case "GroupQueryAttention" if first.shape.dim[1].dim_value != 1:
            yield "is wrong for several tokens over a cache"
        case "MatMulNBits" if options["bits"] not in (4, 8):
            yield "takes 4 or 8 bits only"
        case "MatMulNBits" if options["K"] % options["block_size"]:
            yield "needs whole blocks"
        case "MatMulNBits" if any(node.input[4:]):
            yield "takes no bias and no group index"
        case "MatMulNBits" if options["bits"] == 8 and node.input[3:] and options["K"] // options["block_size"] % 2:
            yield "misreads 8-bit zero points with an odd number of blocks"
        case "Add" if any(name in makers and makers[name].op_type == "Split" for name in node.input):
            yield "misreads a part of a Split, if it is fused into a product"
        case op if op in _ELEMENTWISE and any(_slices_elementwise(makers.get(name), makers) for name in node.input):
            yield "of a slice of an elementwise result fails in the graph compiler"


def _slices_elementwise(node: onnx.NodeProto | None, makers: Mapping[str, onnx.NodeProto]) -> bool:
    source = makers.get(node.input[0]) if node is not None and node.op_type == "Slice" else None
    return source is not None and source.op_type in _ELEMENTWISE
