import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from export.ops.scan import scan, scan_loop


def inputs(tokens, ratio=2, per_channel=False, decay=1.0, seed=0):
    torch.manual_seed(seed)
    heads, dk, dv = 2 * ratio, 8, 12
    q, k = F.normalize(torch.randn(2, tokens, 2, dk), dim=-1)
    g = -decay * torch.rand(tokens, heads, dk if per_channel else 1)
    return q, k, torch.randn(tokens, heads, dv), g, torch.rand(tokens, heads, 1), torch.randn(heads, dk, dv)


def test_the_token_loop_is_the_rule_of_transformers():
    q, k, v, g, beta, state = inputs(20, ratio=1)
    output, after = scan_loop(q * 8**-0.5, k, v, g, beta, state, True)
    expected = torch_recurrent_gated_delta_rule(
        q[None], k[None], v[None], g[None, ..., 0], beta[None, ..., 0], state[None], True
    )
    torch.testing.assert_close((output[None], after[None]), expected)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    tokens=st.integers(1, 140),
    ratio=st.integers(1, 3),
    per_channel=st.booleans(),
    decay=st.sampled_from([0.0, 0.1, 3.0, 30.0]),
    delta=st.booleans(),
    share=st.none() | st.floats(0, 1),
)
def test_chunks_give_the_output_and_state_of_the_loop(tokens, ratio, per_channel, decay, delta, share):
    *rows, state = inputs(tokens, ratio, per_channel, decay)
    real = tokens if share is None else max(1, round(share * tokens))
    output, after = scan(*rows, state, None if share is None else torch.tensor([real], dtype=torch.int32), delta)
    expected = scan_loop(*(x[:real] for x in rows), state, delta)
    torch.testing.assert_close((output[:real], after), expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("beta", [0.9, 1.0])
def test_equal_keys_stay_exact(beta):
    q, k, v, g, _, state = inputs(128, decay=0.0)
    rows = q, k[:1].expand_as(k), v, g, torch.full_like(g, beta)
    torch.testing.assert_close(scan(*rows, state, None, True), scan_loop(*rows, state, True), atol=1e-4, rtol=1e-4)
