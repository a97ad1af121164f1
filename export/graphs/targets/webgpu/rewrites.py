"""Rewrites of finished graphs for WebGPU."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

_COPIES = ("Reshape", "Identity")
"""Within a graph they cost nothing. Into an output they are a copy between buffers."""


class _Editor:
    """Finds the neighbours of a graph's nodes, and collects what replaces them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.nodes = list(self.graph.node)
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.readers[name].append(node)
        self.outputs = {output.name for output in self.graph.output}
        self.values = {info.name: info for info in (*self.graph.input, *self.graph.value_info, *self.graph.output)}
        self._replacements: dict[int, tuple[NodeProto, ...]] = {}

    def maker(self, name: str, op: str) -> NodeProto | None:
        node = self.makers.get(name)
        return node if node and node.op_type == op and id(node) not in self._replacements else None

    def only_reader(self, name: str) -> NodeProto | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def unbroadcast(self, node: NodeProto) -> bool:
        """Whether all inputs of a node have the shape and type of its result."""
        result = self.values[node.output[0]].type
        return all(name in self.values and self.values[name].type == result for name in node.input)

    def value(self, name: str, like: str) -> str:
        self.graph.value_info.append(helper.make_value_info(name, self.values[like].type))
        return name

    def constant(self, name: str, array: np.ndarray) -> str:
        if all(tensor.name != name for tensor in self.graph.initializer):
            self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def replace(self, node: NodeProto, *others: NodeProto) -> None:
        self._replacements[id(node)] = others

    def apply(self) -> None:
        nodes = [new for node in self.nodes for new in self._replacements.get(id(node), [node])]
        del self.graph.node[:]
        self.graph.node.extend(nodes)


def fuse_residual_norms(model: onnx.ModelProto) -> None:
    """One kernel adds a branch to the stream and normalizes the sum."""
    edit = _Editor(model)
    for norm in (node for node in edit.nodes if node.op_type == "SimplifiedLayerNormalization"):
        (total, weight), add = norm.input, edit.maker(norm.input[0], "Add")
        if add and edit.unbroadcast(add) and weight not in edit.makers:
            epsilon = helper.get_node_attr_value(norm, "epsilon")
            ports = [*add.input, weight], [norm.output[0], "", "", total]
            edit.replace(add, _contrib("SkipSimplifiedLayerNormalization", *ports, epsilon=epsilon))
            edit.replace(norm)
    edit.apply()


def activate_before_splitting(model: onnx.ModelProto) -> None:
    """Where all parts of a `Split` pass through SiLU, the whole does, and if it can inside the convolution."""
    edit = _Editor(model)
    for split in (node for node in edit.nodes if node.op_type == "Split"):
        silus = [node for node in map(edit.only_reader, split.output) if node and node.op_type == "QuickGelu"]
        if len(silus) != len(split.output):
            continue
        whole = split.input[0]
        view = edit.maker(whole, "Reshape")
        conv = edit.maker(view.input[0], "CausalConvWithState") if view else None
        if conv and edit.only_reader(conv.output[0]) is view and edit.only_reader(whole):
            conv.attribute.append(helper.make_attribute("activation", "silu"))
        else:
            split.input[0] = edit.value(f"{split.output[0]}.silu", like=whole)
            edit.replace(split, _contrib("QuickGelu", [whole], [split.input[0]], alpha=1.0), split)
        split.output[:] = [silu.output[0] for silu in silus]
        for silu in silus:
            edit.replace(silu)
    edit.apply()


def end_in_kernels(model: onnx.ModelProto) -> None:
    """Has a kernel write each output. A copy would end a pass of dispatches, and plug-ins before 0.6 replay none."""
    edit = _Editor(model)
    for name in (output.name for output in edit.graph.output):
        if (copy := edit.makers[name]).op_type not in _COPIES:
            continue
        add = edit.maker(copy.input[0], "Add")
        if add and copy.op_type == "Reshape" and edit.unbroadcast(add) and copy.input[0] not in edit.outputs:
            # The terms are reshaped in place of their sum, which saves a pass over a recurrent state.
            terms = [edit.value(f"{name}.{index}", like=name) for index in range(2)]
            views = [_reshape(old, copy.input[1], new) for old, new in zip(add.input, terms, strict=True)]
            if not edit.only_reader(old := add.output[0]):
                shape = [size.dim_value or -1 for size in edit.values[old].type.tensor_type.shape.dim]
                views.append(_reshape(name, edit.constant(f"_{shape}", np.array(shape, np.int64)), old))
            edit.replace(add, *views[:2], helper.make_node("Add", terms, [name]), *views[2:])
            edit.replace(copy)
        else:
            dtype = helper.tensor_dtype_to_np_dtype(edit.values[name].type.tensor_type.elem_type)
            copy.output[0], one = edit.value(f"{name}.0", like=name), edit.constant(f"_{dtype}", np.ones((), dtype))
            edit.replace(copy, copy, helper.make_node("Mul", [copy.output[0], one], [name]))
    edit.apply()


def _reshape(old: str, shape: str, new: str) -> NodeProto:
    return helper.make_node("Reshape", [old, shape], [new])


def _contrib(op: str, inputs: list[str], outputs: list[str], **attributes: Any) -> NodeProto:
    return helper.make_node(op, inputs, outputs, domain="com.microsoft", **attributes)
