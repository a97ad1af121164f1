"""A pool of ONNX nodes, from which graphs are cut by naming their outputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from runtime.bundle import WEIGHTS, StoredTensor

OPSET = 17
"""DirectML's scatter kernels match no later version."""

Shape = tuple[int | str, ...]


@dataclass(frozen=True)
class Value:
    dtype: np.dtype
    shape: Shape


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def reads(self) -> Iterator[str]:
        """The inputs, and whatever the node's branches read from outside."""
        yield from self.inputs
        for branch in self.attributes.values():
            if isinstance(branch, Arm):
                local = {name for node in branch.nodes for name in node.outputs}
                yield from (
                    name for node in _needed(branch.nodes, branch.outputs) for name in node.reads if name not in local
                )
            elif isinstance(branch, Subgraph):
                yield from branch.reads


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """A finished graph as a node's attribute, and the values that it reads from outside."""

    graph: onnx.GraphProto
    reads: Sequence[str]

    def __repr__(self) -> str:
        return f"Subgraph({self.reads})"


@dataclass(frozen=True)
class Arm:
    """One side of an `If`."""

    nodes: Sequence[Node] = field(repr=False)
    outputs: Sequence[str]


class Builder:
    """Equal nodes and equal constants are made once, so layers need not share masks or rotations themselves."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.makers: dict[str, Node] = {}
        self.values: dict[str, Value] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.external: dict[str, StoredTensor] = {}
        """Initializers in the weights file. Any other value that no node makes is a graph input."""
        self._known_nodes: dict[object, tuple[str, ...]] = {}
        self._known_constants: dict[object, str] = {}

    def declare(self, value: Value, name: str | None = None) -> str:
        name = name or f"_{len(self.values):x}"
        self.values[name] = value
        return name

    def constant(self, array: np.ndarray) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known_constants:
            name = self._known_constants[key] = self.declare(Value(array.dtype, array.shape))
            self.constants[name] = array
        return self._known_constants[key]

    def add(self, op: str, inputs: Sequence[str], results: Sequence[Value], **attributes: Any) -> tuple[str, ...]:
        """Adds a node. `op` is a standard operator, or "domain::name"."""
        key = op, tuple(inputs), len(results), repr(attributes)
        if key not in self._known_nodes:
            outputs = self._known_nodes[key] = tuple(map(self.declare, results))
            self.nodes.append(Node(op, tuple(inputs), outputs, attributes))
            self.makers.update(dict.fromkeys(outputs, self.nodes[-1]))
        return self._known_nodes[key]

    @contextmanager
    def branch(self) -> Iterator[list[Node]]:
        """Collects the nodes added meanwhile apart from the others, for one side of an `If`."""
        outer = self.nodes, self._known_nodes
        self.nodes, self._known_nodes = [], dict(self._known_nodes)
        yield self.nodes
        self.nodes, self._known_nodes = outer

    def frontier(self, source: str, outputs: Iterable[str]) -> list[str]:
        """The computed values that `outputs` need and that stay the same when `source` changes.

        With these kept from one run, `outputs` for another `source` cost only the nodes that depend on it. A reshaped
        value is kept as it was before, which spares a copy.
        """
        varying, kept = {source}, {}
        nodes = _needed(self.nodes, outputs)
        computed = {name for node in nodes for name in node.outputs}
        reshaped = {node.outputs[0]: node.inputs[0] for node in nodes if node.op == "Reshape"}
        for node in nodes:
            if not varying.isdisjoint(node.reads):
                steady = (reshaped.get(name, name) for name in node.reads if name not in varying)
                kept.update(dict.fromkeys(name for name in steady if name in computed))
                varying.update(node.outputs)
        return list(kept)

    def may_overwrite(self, old: str, new: str, output: str, first_node: int) -> bool:
        """Whether `new` can share the buffer of the input `old`, which only nodes from `first_node` on have seen.

        It can if every node that reads `old` must run before `new` is written, and `output` is no view of `old`.
        """
        nodes, views = self.nodes[first_node:], {old}
        before = {id(node) for node in _needed(nodes, [new])}
        for node in nodes:
            if not views.isdisjoint(node.reads):
                if node.op in ("Reshape", "Identity"):
                    views.update(node.outputs)
                elif id(node) not in before:
                    return False
        return views.isdisjoint([output, new]) and self.makers[new].op in ("Reshape", "com.microsoft::LinearAttention")

    def cut(self, outputs: Mapping[str, str], given: Mapping[str, str] | None = None) -> onnx.ModelProto:
        """The graph that computes `outputs`, taking `given` as further inputs. Both map public names to values."""
        names = {value: name for name, value in (given or {}).items()}
        nodes = _needed(self.nodes, outputs.values(), stop=set(names))
        computed = {name for node in nodes for name in node.outputs}
        for name, value in outputs.items():
            if value in computed and value not in names:
                names[value] = name
            else:
                nodes.append(Node("Identity", (value,), (name,), {}))
        read = {name for node in nodes for name in node.reads} - computed
        sources = [name for name in self.values if name in read]
        graph = helper.make_graph(
            [self._node(node, names) for node in nodes],
            "deltaport",
            [self._info(names.get(n, n), n) for n in sources if n not in self.constants and n not in self.external],
            [self._info(name, value) for name, value in outputs.items()],
            [numpy_helper.from_array(self.constants[name], name) for name in sources if name in self.constants]
            + [_reference(name, self.external[name]) for name in sources if name in self.external],
            value_info=[self._info(n, n) for node in nodes for n in node.outputs if n in computed and n not in names],
        )
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def _info(self, name: str, value: str) -> onnx.ValueInfoProto:
        known = self.values[value]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(known.dtype), known.shape)

    def _node(self, node: Node, names: Mapping[str, str]) -> onnx.NodeProto:
        domain, _, op = node.op.rpartition("::")
        attributes = {k: self._subgraph(v, names) if isinstance(v, Arm) else v for k, v in node.attributes.items()}
        attributes |= {k: v.graph for k, v in node.attributes.items() if isinstance(v, Subgraph)}
        inputs, outputs = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
        return helper.make_node(op, inputs, outputs, domain=domain or None, **attributes)

    def _subgraph(self, branch: Arm, names: Mapping[str, str]) -> onnx.GraphProto:
        nodes = [self._node(node, names) for node in _needed(branch.nodes, branch.outputs)]
        return helper.make_graph(nodes, "branch", [], [self._info(name, name) for name in branch.outputs])


def _needed(nodes: Sequence[Node], outputs: Iterable[str], stop: Iterable[str] = ()) -> list[Node]:
    wanted, stop, kept = set(outputs), set(stop), []
    for node in reversed(nodes):
        if any(name in wanted and name not in stop for name in node.outputs):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]


def _reference(name: str, stored: StoredTensor) -> onnx.TensorProto:
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(stored.dtype))
    tensor = onnx.TensorProto(name=name, dims=stored.shape, data_type=dtype, data_location=onnx.TensorProto.EXTERNAL)
    for key, value in (("location", WEIGHTS), ("offset", stored.offset), ("length", stored.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
