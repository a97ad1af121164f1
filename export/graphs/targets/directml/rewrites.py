"""Rewrites of finished graphs, which make DirectML take them whole and compute them rightly."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_ACTIVATIONS = frozenset({"Sigmoid", "Tanh", "Relu", "Softplus"})
_LONGEST_GATHER = 16384


def write_states_early(model: onnx.ModelProto) -> None:
    """In a graph for prompts, makes the next norm's weight depend on each new state, without changing it.

    DirectML leaves for last what nothing waits for. Every layer's rows would stay in scratch memory until then.
    """
    graph = model.graph
    inputs = {port.name: port.type.tensor_type for port in graph.input}
    if not inputs.keys() >= {"feed", "count"}:
        return
    weights = {name for name, kind in inputs.items() if kind.elem_type == TensorProto.FLOAT and len(kind.shape.dim) < 3}
    nodes, waiting = list[onnx.NodeProto](), list[str]()
    for node in graph.node:
        while waiting and node.op_type in ("SimplifiedLayerNormalization", "Mul") and node.input[1] in weights:
            state = waiting.pop()
            nodes += [
                helper.make_node("Reshape", [state, "_flat"], [f"{state}.flat"]),
                helper.make_node("Gather", [f"{state}.flat", "_first"], [f"{state}.first"]),
                helper.make_node("Where", ["_true", node.input[1], f"{state}.first"], [f"{state}.weight"]),
            ]
            node.input[1] = f"{state}.weight"
            weights.add(node.input[1])
        if node.op_type == "Reshape" and node.output[0].startswith("next.state"):
            waiting.append(node.input[0])
        nodes.append(node)
    if len(nodes) > len(graph.node):
        constants = {"_flat": ([-1], "int64"), "_first": ([0], "int32"), "_true": (True, "bool")}
        graph.initializer.extend(numpy_helper.from_array(np.array(*each), name) for name, each in constants.items())
        del graph.node[:]
        graph.node.extend(nodes)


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
