import numpy as np
import onnxruntime as ort
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from quantize.budget import LADDER
from quantize.errors import QuantizationError
from quantize.formats import Format, QuantizedMatrix
from quantize.rounding import round_to_nearest

quick = settings(max_examples=60, derandomize=True, deadline=None)


@st.composite
def matrices(draw):
    shape = draw(st.integers(1, 9)), draw(st.integers(1, 300))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    spread, offset = draw(st.sampled_from([0, 1e-2, 1, 300])), draw(st.sampled_from([0, 0, -3, 3]))
    return (torch.randn(shape, generator=generator) + offset) * spread


@quick
@given(matrices(), st.sampled_from(LADDER))
def test_no_weight_moves_by_more_than_a_step(weight, form):
    matrix = round_to_nearest(weight, form)
    steps = matrix.scales.float().abs().repeat_interleave(form.block, 1)[:, : weight.shape[1]]
    # With zero points the grid spans the block. Without, its short side ends one step early.
    assert ((matrix.dequantize() - weight).abs() <= steps * (0.52 if form.zeros else 1.1)).all()
    assert (steps <= 2.01 * weight.abs().max() / form.top + 2**-24).all()


@quick
@given(matrices(), st.sampled_from([*LADDER, Format(2, 32, zeros=True)]))
def test_packing_loses_nothing_and_has_the_promised_shapes(weight, form):
    matrix = round_to_nearest(weight, form)
    packed = matrix.pack()
    assert {key: (tensor.dtype, tensor.shape) for key, tensor in packed.items()} == form.fields(*weight.shape)
    assert sum(tensor.nbytes for tensor in packed.values()) == form.nbytes(*weight.shape)
    assert torch.equal(QuantizedMatrix.unpack(form, weight.shape[1], packed).dequantize(), matrix.dequantize())


@pytest.mark.parametrize("form", LADDER, ids=str)
def test_onnx_runtime_reads_the_packed_matrix_as_we_do(form):
    rows, columns = 6, 3 * form.block  # an odd number of blocks leaves half a byte of zero points
    matrix = round_to_nearest(torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)), form)
    packed = matrix.pack() | {"scales": matrix.scales.float()}
    node = helper.make_node(
        "MatMulNBits",
        ["x", *packed],
        ["y"],
        domain="com.microsoft",
        K=columns,
        N=rows,
        bits=form.bits,
        block_size=form.block,
    )
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph(
        [node], "product", [x], [y], [numpy_helper.from_array(v.numpy(), k) for k, v in packed.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"x": np.eye(columns, dtype=np.float32)})
    np.testing.assert_allclose(found.T, matrix.dequantize(), atol=1e-5)


def test_weights_beyond_float16_scales_are_refused():
    with pytest.raises(QuantizationError, match="too large for float16"):
        round_to_nearest(torch.full((1, 32), 1e7), Format(4, 32, zeros=True))
