"""Graphs that are wrong on purpose, as a faulty driver would make them."""

import onnx


def swap_operator(file, old="QuickGelu", new="Tanh"):
    model = onnx.load(file, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == old:
            node.CopyFrom(onnx.helper.make_node(new, node.input, node.output))
    file.write_bytes(model.SerializeToString())
