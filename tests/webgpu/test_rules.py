"""The facts that WebGPU's graphs are shaped around. If one of these fails, the rules or a workaround must change."""

import shutil
import sys
from itertools import chain, repeat

import numpy as np
import onnx.parser
import pytest
import torch

from export.graphs.targets.webgpu.rewrites import end_in_kernels
from export.graphs.targets.webgpu.rules import PORTABLE_KERNELS
from runtime.bundle import Bundle, Graph
from runtime.providers.device import Wishes
from runtime.providers.webgpu import WebGpu
from tests.gpus import DATA
from tests.programs import self_test_error

CONSTANTS = (
    "int64[1] zero = {0}, int64[1] one = {1}, int64 axis = {1}, int64[2] shape = {4, 2}, int64[2] same = {2, 4}, "
    "int64[2] halves = {2, 2}, int64[4] pads = {0, 1, 0, 1}, int32[1, 4] places = {0, 1, 0, 1}, bool yes = {1}"
)
CALLS = {
    **dict.fromkeys("Add Sub Mul Div Pow Max Min Equal Less LessOrEqual Greater GreaterOrEqual".split(), "(x, x)"),  # noqa: SIM905
    **dict.fromkeys(("Gather", "ReduceSum", "TopK"), "(x, one)"),
    "Cast": "<to=10>(x)",
    "Concat": "<axis=0>(x, x)",
    "CumSum": "(x, axis)",
    "Expand": "(x, same)",
    "GatherElements": "(x, places)",
    "Gemm": "<transB=1>(x, x)",
    "Pad": "(x, pads)",
    "Reshape": "(x, shape)",
    "ScatterElements": "(x, places, x)",
    "Slice": "(x, zero, one)",
    "Split": "<axis=1>(x, halves)",
    "Tile": "(x, halves)",
    "Where": "(yes, x, x)",
}
IN_EVERY_MODEL = ("Conv", "Gelu", "MatMul", "Normalization", "GroupQuery", "Range", "Rotary")
"""These need operands of their own, and the tests of the families and of the tracer run them."""


@pytest.fixture
def device(tmp_path):
    return WebGpu(Bundle.open(shutil.copytree(DATA / "bundle-v2", tmp_path / "bundle")), Wishes())


def session_of(device, model):
    (device.bundle.folder / "test.onnx").write_bytes(model.SerializeToString())
    return device.session(None, Graph(role="body", file="test.onnx"), {})


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]> g {text}')


def test_the_provider_has_each_kernel_that_the_build_counts_on(device):
    for op, dtypes in PORTABLE_KERNELS.items():
        for dtype in [] if any(part in op for part in IN_EVERY_MODEL) else sorted(dtypes):
            results = "y, other" if op in ("Split", "TopK") else "y"
            call = f"{results} = {op}{CALLS.get(op, '(x)')}"
            model = graph(f"({dtype.replace('float32', 'float')}[2, 4] x) => (y) <{CONSTANTS}> {{ {call} }}")
            assert session_of(device, model).get_providers()[0] == "WebGpuExecutionProvider", (op, dtype)


@pytest.mark.parametrize(("op", "approximate"), [("FastGelu", "tanh"), ("Gelu", "none")])
def test_gelu_is_right_over_all_of_float16(device, op, approximate):
    """Although the cube inside it overflows."""
    x = np.append(sizes := np.geomspace(1e-3, 6e4, 200), -sizes).astype(np.float16)
    session = session_of(device, graph(f"(float16[400] x) => (float16[400] y) {{ y = com.microsoft.{op}(x) }}"))
    device.run(session, {"x": device.allocate(x)}, {"y": (y := device.allocate(0 * x))})
    expected = torch.nn.functional.gelu(torch.from_numpy(x).float(), approximate=approximate)
    np.testing.assert_allclose(device.read(y), expected, rtol=3e-3, atol=3e-3)


def replayed(device, model):
    """The output after a second run with new inputs, which are all 2."""
    if not device.records(1):
        pytest.skip("this ONNX Runtime replays nothing")
    session = session_of(device, model)
    x, y = (
        device.allocate(np.ones(port[0].shape, np.float32)) for port in (session.get_inputs(), session.get_outputs())
    )
    run = device.bind(session, 1, {"x": x}, {"y": y})
    run()
    device.write(x, np.full(x.shape, 2, np.float32))
    run()
    return device.read(y)


@pytest.mark.parametrize("first", ["Neg(x)", "Add(x, x)"])
def test_a_replay_writes_a_reshaped_output_with_and_without_a_kernel(device, first):
    model = graph(
        f"(float[2, 4] x) => (float[4, 2] y) <{CONSTANTS}, float[2, 4] a> {{ a = {first} y = Reshape(a, shape) }}"
    )
    copied = replayed(device, model)
    end_in_kernels(model)
    assert set(copied.flat) == set(replayed(device, model).flat) == {-2 if first == "Neg(x)" else 4}


def test_a_replay_makes_the_copy_in_a_scatter(device):
    nodes = "row = Gather(x, zero) y = ScatterElements(x, places, row)"
    assert set(replayed(device, graph(f"(float[2, 4] x) => (float[2, 4] y) <{CONSTANTS}> {{ {nodes} }}")).flat) == {2}


@pytest.mark.parametrize("width", [1, 3])
def test_the_self_test_catches_an_output_that_only_the_first_run_writes(device, width, monkeypatch):
    name, bind = "last" if width == 1 else "hidden", WebGpu.bind

    def forgetful(self, session, tokens, inputs, outputs):
        if tokens != width or name not in outputs:
            return bind(self, session, tokens, inputs, outputs)
        elsewhere = self.allocate(np.zeros(outputs[name].shape, outputs[name].dtype))
        first, later = (bind(self, session, tokens, inputs, outputs | {name: y}) for y in (outputs[name], elsewhere))
        runs = chain([first], repeat(later))
        return lambda: (next(runs)(), elsewhere)

    folder = device.bundle.folder
    assert self_test_error(folder, "webgpu", widths=[1, 3]) < 0.05
    monkeypatch.setattr(WebGpu, "bind", forgetful)
    assert self_test_error(folder, "webgpu", widths=[1, 3]) > 0.2


@pytest.mark.parametrize(("tokens", "even"), [(16, True), (64, False)])
def test_attention_over_a_prompt_carries_probabilities_from_tile_to_tile(device, tokens, even):
    """Why prompts avoid it. With keys of zero, the last token should attend to all alike, as one-hot values show."""
    if not (even or (sys.platform == "linux" and device.adapter.software)):
        pytest.skip("the fault was seen on the software Vulkan device")
    rows, cache = f"float[1, {tokens}, 64]", "float[1, 1, 64, 64]"
    model = graph(
        f"({rows} zeros, {rows} v, {cache} keys, {cache} values, int32[1] last, int32[1] total) "
        f"=> ({rows} y, {cache} a, {cache} b) "
        "{ y, a, b = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>"
        "(zeros, zeros, v, keys, values, last, total) }"
    )
    values, past = np.eye(tokens, 64, dtype=np.float32)[None], np.zeros((1, 1, 64, 64), np.float32)
    arrays = {
        "zeros": 0 * values,
        "v": values,
        "keys": past,
        "values": past,
        "last": np.int32([tokens - 1]),
        "total": np.int32([tokens]),
    }
    inputs = {name: device.allocate(array) for name, array in arrays.items()}
    outputs = {"y": device.allocate(values), "a": inputs["keys"], "b": inputs["values"]}
    device.bind(session_of(device, model), tokens, inputs, outputs)()
    assert np.allclose(device.read(outputs["y"])[0, -1, :tokens], 1 / tokens, rtol=1e-3) == even
