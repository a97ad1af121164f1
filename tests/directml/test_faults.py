"""The faults of DirectML that the graphs are shaped around. If one of these fails, its workaround can go."""

import numpy as np
import onnx.parser
import onnxruntime as ort
import pytest

from export.graphs.targets.directml.rewrites import gather_partial_views

CPU, DML = "CPUExecutionProvider", ("DmlExecutionProvider", {"device_id": 0})


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> g {text}')


def run(model, provider, **feeds):
    session = ort.InferenceSession(model.SerializeToString(), providers=[provider], enable_fallback=0)
    return session.run(None, feeds)[0].astype(np.float32)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("view", ["b = Slice(a, one, four, zero, one)", "unread, b = Split<axis=0>(a, sizes)"])
def test_a_partial_view_between_elementwise_operators_fails_until_it_is_a_gather(view):
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] four = {4}, int64[2] sizes = {1, 3}"
    model = graph(f"(float[4,8] x) => (float[3,8] y) <{constants}, float[4,8] a> {{ a = Exp(x) {view} y = Abs(b) }}")
    with pytest.raises(Exception, match="80070057"):
        run(model, DML, x=noise(4, 8))
    gather_partial_views(model)
    np.testing.assert_allclose(run(model, DML, x=noise(4, 8)), np.exp(noise(4, 8))[1:], rtol=1e-5)


def test_a_fused_addition_misreads_a_split_until_it_is_a_gather():
    model = graph(
        "(float[4,2,64,32] x, float[4,1,64,64] a) => (float[4,1,64,32] y) <int64[2] sizes = {1, 1}> "
        "{ first, second = Split<axis=1>(x, sizes) product = MatMul(a, first) y = Add(product, second) }"
    )
    feeds = {"x": noise(4, 2, 64, 32), "a": noise(4, 1, 64, 64)}
    assert not np.allclose(run(model, DML, **feeds), run(model, CPU, **feeds), atol=0.1)
    gather_partial_views(model)
    np.testing.assert_allclose(run(model, DML, **feeds), run(model, CPU, **feeds), atol=1e-3)


def test_the_float16_norm_is_wrong_on_large_activations():
    model = graph("(float16[1,512] x, float16[512] w) => (float16[1,512] y) { y = SimplifiedLayerNormalization(x, w) }")
    feeds = {"x": (2000 * noise(1, 512)).astype(np.float16), "w": np.ones(512, np.float16)}
    assert not np.allclose(run(model, DML, **feeds), run(model, CPU, **feeds), atol=0.1)


def test_fused_attention_is_wrong_for_several_tokens_over_a_cache():
    model = graph(
        "(float[1,2,64] x, float[1,1,8,64] past) => (float[1,2,64] y, float[1,1,8,64] k, float[1,1,8,64] v) "
        "<int32[1] last = {5}, int32 total = {6}> { y, k, v = "
        "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, scale=0.01>(x, x, x, past, past, last, total) }"
    )
    feeds = {"x": noise(1, 2, 64), "past": 1 + noise(1, 1, 8, 64)}
    assert not np.allclose(run(model, DML, **feeds), run(model, CPU, **feeds), atol=0.1)
