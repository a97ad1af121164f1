"""Routed experts for the CPU, which branches to each."""

import math

import torch
import torch.nn.functional as F
from onnx import GraphProto, TensorProto, ValueInfoProto, compose
from onnx.helper import make_graph, make_node, make_tensor, make_tensor_value_info
from torch import Tensor

from export.graphs.builder import Subgraph
from export.graphs.lengths import TOKENS
from export.graphs.tracer import Spec, Tracer
from export.layers import Experts

FAN_OUT = 16
"""Branches in each level of the tree. Loading time doubles with each level, and a call tests each branch."""


def branched(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Sorts the tokens by expert, and runs each expert that has any once, in a branch of its own.

    The CPU's fast kernel takes only constant weights, which it repacks at load. On gathered ones it is 50 times slower.
    """
    active, hidden, flat = chosen.shape[1], x.shape[1], chosen.flatten()
    size = t.emit("Shape", flat, like=Spec((1,), torch.int64))

    def argsort(keys: Tensor) -> Tensor:
        return t.emit("TopK", keys, size, like=[keys, keys], largest=0)[1]

    order = argsort(flat)
    tokens = t.emit("Div", order, active, like=order)
    bounds = (flat < torch.arange(experts.count + 1)[:, None]).sum([1])  # expert i has tokens[bounds[i]:bounds[i + 1]]
    reads = [t.name(each) for each in (x, tokens, bounds)]
    tree = _tree(_leaves(t, experts, *reads), range(experts.count), t.name(bounds), nothing := _nothing(hidden))
    branches = {"then_branch": Subgraph(tree, reads), "else_branch": Subgraph(nothing, [])}
    outputs = t.emit("If", size > 0, like=Spec((len(flat), hidden), x.dtype), **branches)
    return (shares[:, None] @ outputs.index_select(0, argsort(order)).view(-1, active, hidden)).flatten(1)


def _tree(leaves: list[GraphProto], ids: range, bounds: str, nothing: GraphProto, name: str = "tree") -> GraphProto:
    """Joins the outputs of the experts `ids`, skipping each group of them that has no tokens."""
    if len(ids) == 1:
        return leaves[ids[0]]
    step = math.ceil(len(ids) / FAN_OUT)
    groups = [ids[start : start + step] for start in range(0, len(ids), step)]
    flags, parts = ([f"{name}.{kind}.{index}" for index in range(len(groups))] for kind in ("flag", "part"))
    branches = (_tree(leaves, group, bounds, nothing, f"{name}.sub") for group in groups)
    nodes = [
        make_node("Gather", [bounds, f"{name}.first"], [f"{name}.start"]),
        make_node("Gather", [bounds, f"{name}.last"], [f"{name}.end"]),
        make_node("Less", [f"{name}.start", f"{name}.end"], [f"{name}.busy"]),
        make_node("Split", [f"{name}.busy"], flags),
        *(
            make_node("If", [flag], [part], then_branch=branch, else_branch=nothing)
            for flag, part, branch in zip(flags, parts, branches, strict=True)
        ),
        make_node("Concat", parts, [name], axis=0),
    ]
    edges = {f"{name}.first": [group.start for group in groups], f"{name}.last": [group.stop for group in groups]}
    return make_graph(nodes, name, [], [_rows(name)], _integers(edges))


def _leaves(t: Tracer, experts: Experts, x: str, tokens: str, bounds: str) -> list[GraphProto]:
    """For each expert, a graph that picks its rows of `x` and runs them. It is traced once, and then moved along."""
    stacks = experts.up.weight, experts.down.weight
    names = [t.name(p.codes).removesuffix(".codes") if (p := t.packed(stack)) else t.name(stack) for stack in stacks]
    firsts = {
        name: stored.rows(0, stored.shape[0] // experts.count)
        for name, stored in t.tensors.items()
        if name.startswith(tuple(names))
    }
    with Tracer(t.target, firsts, t.matrices) as tracer:
        up, down = (
            tracer.bind(torch.empty(len(stack) // experts.count, stack.shape[1], device="meta"), name)
            for stack, name in zip(stacks, names, strict=True)
        )
        y = F.linear(experts.activation(F.linear(tracer.input("x", (TOKENS, up.shape[1])), up)), down)
    first = compose.add_prefix_graph(tracer.builder.cut({"y": tracer.name(y)}).graph, "expert.")
    nodes = [
        make_node("Gather", [bounds, "expert.first"], ["expert.start"]),
        make_node("Gather", [bounds, "expert.last"], ["expert.end"]),
        make_node("Slice", [tokens, "expert.start", "expert.end"], ["expert.tokens"]),
        make_node("Gather", [x, "expert.tokens"], ["expert.x"]),
        *first.node,
    ]

    def leaf(index: int) -> GraphProto:
        edges = _integers({"expert.first": [index], "expert.last": [index + 1]})
        graph = make_graph(nodes, "expert", [], [_rows("expert.y")], [*edges, *first.initializer])
        for tensor in graph.initializer:
            if stored := firsts.get(tensor.name.removeprefix("expert.")):
                offset = next(entry for entry in tensor.external_data if entry.key == "offset")
                offset.value = str(stored.offset + index * stored.nbytes)
        return graph

    return [leaf(index) for index in range(experts.count)]


def _nothing(hidden: int) -> GraphProto:
    return make_graph(
        [], "nothing", [], [_rows("nothing")], [make_tensor("nothing", TensorProto.FLOAT, (0, hidden), [])]
    )


def _rows(name: str) -> ValueInfoProto:
    return make_tensor_value_info(name, TensorProto.FLOAT, None)


def _integers(named: dict[str, list[int]]) -> list[TensorProto]:
    return [make_tensor(name, TensorProto.INT64, (len(values),), values) for name, values in named.items()]
