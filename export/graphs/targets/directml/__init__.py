"""DirectML's programs: one that lets the driver use its own kernels, and one as plain as can be."""

from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import helper

from export.graphs import kernels
from export.graphs.builder import OPSET
from export.graphs.experts.gathered import gathered
from export.graphs.target import Target
from export.graphs.targets.directml import rewrites, rules
from runtime.bundle.ports import SLAB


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
    leaves=True,
    one_way_prompts=True,
    products=torch.float16,
    feed=torch.float16,
    lowerings={"deltaport::rms_norm": kernels.rms_norm, "deltaport::rotate": kernels.rotate},
    experts=gathered,
    slab=SLAB,
    candidates=lambda logits, vocabulary, k: logits.float()[:, :vocabulary].topk(k),
    own_graphs={("transfer", None): _transfer_graph},
    rewrites=(rewrites.write_states_early, rewrites.gather_partial_views, rewrites.bias_activated_products),
    faults=rules.faults,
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
