"""DirectML's programs, with the rewrites and the check that make it take a graph whole and compute it rightly.

directml-1.24.4.jsonl lists the kernels of the last DirectML wheel that can join a fused graph.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from export.graphs import kernels
from export.graphs.builder import OPSET
from export.graphs.experts.gathered import gathered
from export.graphs.target import Target

_ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Exp", "Log", "Sqrt", "Cast", "Sigmoid", "Tanh"})
_ACTIVATIONS = frozenset({"Sigmoid", "Tanh", "Relu", "Softplus"})
_LONGEST_GATHER = 16384


@dataclass(frozen=True)
class Kernel:
    op: str
    domain: str
    since: int
    types: list[str]
    constant_inputs: list[int]
    inputs: int | None
    """The only number of inputs with which the kernel fuses."""


def gather_partial_views(model: onnx.ModelProto) -> None:
    """Replaces with `Gather` each `Slice`, and each `Split` that is only partly read or that feeds an `Add`.

    DirectML's graph compiler fails (80070057) on a partial view between two elementwise operators. And when it fuses
    an `Add` into a matrix product, it silently misreads an addend that is a view.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {info.name: info.type.tensor_type.shape.dim for info in (*graph.input, *graph.value_info, *graph.output)}
    read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    added = {name for node in graph.node if node.op_type == "Add" for name in node.input}
    nodes = []
    for node in graph.node:
        views: list[tuple[str, Sequence[int]]] = []
        if node.op_type == "Slice":
            start, end, axis, step = (numpy_helper.to_array(constants[name]).item() for name in node.input[1:])
            views = [(node.output[0], range(shapes[node.input[0]][axis].dim_value)[start:end:step])]
        elif node.op_type == "Split" and any(name in added or name not in read for name in node.output):
            axis, ends = node.attribute[0].i, [0, *numpy_helper.to_array(constants[node.input[1]]).cumsum()]
            views = [(name, range(*ends[i : i + 2])) for i, name in enumerate(node.output) if name in read]
        if not views or any(not 0 < len(indices) <= _LONGEST_GATHER for _, indices in views):
            nodes.append(node)
            continue
        for name, indices in views:
            key = f"_{indices}".replace(" ", "")
            if key not in constants:
                constants[key] = numpy_helper.from_array(np.array(indices, np.int32), key)
            nodes.append(helper.make_node("Gather", [node.input[0], key], [name], axis=axis))
    used = {name for node in nodes for name in node.input}
    kept = [tensor for name, tensor in constants.items() if name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept, value_info=graph.value_info))


def bias_activated_products(model: onnx.ModelProto) -> None:
    """Gives a bias of 0 to each `Gemm` before an activation. Without one, DirectML fuses them into an invalid node."""
    graph = model.graph
    activated = {node.input[0] for node in graph.node if node.op_type in _ACTIVATIONS}
    products = [node for node in graph.node if node.op_type == "Gemm" and node.output[0] in activated]
    for node in products:
        node.input.append("_zero")
    if products:
        graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), "_zero"))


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
    lines = Path(__file__).with_name("directml-1.24.4.jsonl").read_bytes().splitlines()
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


def _transfer_graph() -> onnx.ModelProto:
    """No nodes, and a port for each type that is both input and output: a session on it copies to and from a GPU."""
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(name)), None)
        for name in ("float32", "float16", "int32", "uint8")
    ]
    graph = helper.make_graph([], "transfer", ports, ports)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)


_DML = Target(
    "dml",
    widths=(1, 16, 64, 128, 256, 512),
    products=torch.float16,
    feed=torch.float16,
    lowerings={"deltaport::rms_norm": kernels.rms_norm, "deltaport::rotate": kernels.rotate},
    experts=gathered,
    head_slab=2**25,  # the generic kernel unpacks a whole matrix into scratch memory
    candidates=lambda logits, vocabulary, k: logits.float()[:, :vocabulary].topk(k),
    guess_graph=True,
    own_graphs={"transfer": _transfer_graph},
    rewrites=(gather_partial_views, bias_activated_products),
    faults=faults,
)
TARGETS = {
    "dml": _DML,
    "dml-plain": replace(
        _DML,
        speculates=False,
        vendor_kernels=False,
        widths=(1, 16, 64, 256),
        products=torch.float32,
        feed=torch.float32,
        lowerings={},
    ),
}
