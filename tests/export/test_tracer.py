"""Each lowering against PyTorch, and each GPU's check against the graphs it must refuse."""

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from export.graphs.targets import TARGETS
from export.graphs.tracer import TOKENS, Tracer
from runtime import DeltaportError

WEIGHT = torch.linspace(-1, 1, 8)
FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * x / (x.abs() + 1) ** 1.5 - x.square().add(1).rsqrt(),
    "activations": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.softplus(x, 2) + x.tanh().relu(),
    "choices": lambda x: torch.where(x > 0, x.clamp(max=0.5), x.masked_fill(x <= -1, 3)).maximum(-x).clamp_min(0.1),
    "norms": lambda x: F.layer_norm(x, [8], WEIGHT, WEIGHT) + F.rms_norm(x, [8], WEIGHT, 1e-5),
    "reductions": lambda x: x.softmax(-1).cumsum(1) + x.sum(1, keepdim=True) * x.mean(-1)[:, None] - x.amax(1)[:, None],
    "views": lambda x: torch.stack(x.exp().unflatten(1, (2, 4)).transpose(1, 2).unbind(2), 1).flatten(1)[:, 1::2] * 2,
    "part of a split": lambda x: x.exp().chunk(2, 1)[1].sin(),
    "rows": lambda x: torch.cat([x[-2:], x[:-2]]) + F.pad(x, (1, 0))[:, :8] + x[:, 3, None].expand(-1, 8),
    "products": lambda x: F.linear(x, WEIGHT[:, None] * WEIGHT, WEIGHT) @ torch.ones(8, 2).repeat(1, 2),
    "scatter": lambda x: x.scatter(1, x.topk(3).indices, x[:, :3].exp()),
    "indexing": lambda x: x.gather(1, x.topk(3).indices) + x.index_select(1, torch.tensor([7, 0, 2])),
}


def trace(function, target, rows):
    with torch.inference_mode(), Tracer(TARGETS[target], {}, {}) as tracer:
        result = function(tracer.input("x", (rows, 8)))
    return tracer.builder.cut({"y": tracer.name(result)})


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("target", "rows"), [("cpu", TOKENS), ("dml", 5), ("webgpu", 5)])
def test_a_traced_graph_computes_what_pytorch_does(name, target, rows):
    graph, x = trace(FUNCTIONS[name], target, rows), torch.randn(5, 8, generator=torch.manual_seed(0))
    for rewrite in TARGETS[target].rewrites:
        rewrite(graph)
    assert target == "cpu" or list(TARGETS[target].faults(graph)) == []
    session = ort.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], FUNCTIONS[name](x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [(torch.sort, "sort.*no lowering"), (lambda x: x + torch.arange(len(x))[:, None], "as long as its input")],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(DeltaportError, match=message):
        trace(function, "cpu", TOKENS)


@pytest.mark.parametrize(
    ("update", "safe"),
    [
        (lambda x, state: (x, (state + x).flatten()), True),
        (lambda x, state: (state * x, x.exp().flatten()), False),
        (lambda x, state: (state, (state + x).flatten()), False),
    ],
    ids=["read first", "read at any time", "returned as it is"],
)
def test_a_state_is_overwritten_only_after_its_last_reader(update, safe):
    with torch.inference_mode(), Tracer(TARGETS["cpu"], {}, {}) as tracer:
        output, new = update(tracer.input("x", (2, 4)), tracer.input("old", (8,)).view(2, 4))
    assert tracer.builder.may_overwrite("old", tracer.name(new), tracer.name(output), 0) == safe


def product(bits=4, columns=64, inputs="x, w, s"):
    return f"y = com.microsoft.MatMulNBits<K={columns}, N=2, bits={bits}, block_size=32>({inputs})"


REFUSED = {
    "Shape has no fusable kernel": ("float[2] x", "y = Shape(x)"),
    "fuses only with 2 inputs": ("float[2] x", "y = Max(x, x, x)"),
    "does not take int64": ("int64[2] x", "y = Mod(x, x)"),
    "needs a constant as input 1": ("float[2] x, int64[1] s", "y = Reshape(x, s)"),
    "empty tensor": ("float[0] x", "y = Exp(x)"),
    "above rank 4": ("float[1,1,1,2,2] x", "y = MatMul(x, x)"),
    "allowzero": ("float[2] x", "y = Reshape<allowzero=1>(x, one)"),
    "large float16": ("float16[2] x", "y = SimplifiedLayerNormalization(x, x)"),
    "several tokens": ("float[1,2,8] x", "y = com.microsoft.GroupQueryAttention(x, x, x)"),
    "4 or 8 bits": ("float[1,64] x", product(bits=2)),
    "whole blocks": ("float[1,48] x", product(columns=48)),
    "no bias": ("float[1,64] x", product(inputs="x, w, s, z, g, b")),
    "odd number of blocks": ("float[1,96] x", product(8, 96, "x, w, s, z")),
    "part of a Split": ("float[4] x", "a, b = Split(x) y = Add(a, b)"),
    "slice of an elementwise": ("float[4] x", "a = Exp(x) b = Slice(a, one, one) y = Exp(b)"),
}


REFUSED_BY_WEBGPU = {
    "no kernel for Round": ("float[2] x", "y = Round(x)"),
    "no kernel for LinearAttention": ("float[2] x", "y = com.microsoft.LinearAttention(x)"),
    "Slice does not take int32": ("int32[2] x", "y = Slice(x, one, one)"),
    "no weight for each head": ("float[2,2] x", "y = SimplifiedLayerNormalization(x, x)"),
}


@pytest.mark.parametrize(
    ("target", "message"), [*(("dml", each) for each in REFUSED), *(("webgpu", each) for each in REFUSED_BY_WEBGPU)]
)
def test_the_check_refuses(target, message):
    inputs, nodes = (REFUSED | REFUSED_BY_WEBGPU)[message]
    header = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>'
    graph = onnx.parser.parse_model(f"{header} g ({inputs}) => (float y) <int64[1] one = {{1}}> {{ {nodes} }}")
    assert message in next(TARGETS[target].faults(graph))
