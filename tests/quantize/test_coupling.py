import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize import coupling
from quantize.coupling import Coupling, quantize_in_groups
from quantize.formats import Format
from quantize.rounding import round_to_nearest

ROWS = 192


def rounded(weight):
    return round_to_nearest(weight, Format(4, 32, zeros=True))


def summary_of(gradients, weight):
    sketch = Coupling(len(weight), "cpu")
    for window in gradients.split(256):
        sketch.add(window)
    return sketch.summary(weight)


@pytest.fixture
def problem():
    """Weights, and two sets of gradients that lie mostly in a few directions."""
    torch.manual_seed(0)
    gradients = torch.randn(4096, 8) @ torch.randn(8, ROWS) + torch.randn(4096, ROWS)
    return torch.randn(ROWS, 256), *(gradients * torch.rand(ROWS).add(0.5)).chunk(2)


@pytest.mark.parametrize("rank", [32, 512])
def test_feedback_across_rows_lowers_the_loss_on_other_gradients(problem, rank, monkeypatch):
    monkeypatch.setattr(coupling, "RANK", rank)
    weight, seen, unseen = problem
    matrix, _ = quantize_in_groups(weight, summary_of(seen, weight), rounded, ())
    found, plain = ((unseen @ (weight - each.dequantize())).square().sum() for each in (matrix, rounded(weight)))
    assert found < 0.6 * plain


def test_rows_that_come_last_and_stay_exact_take_up_most_of_the_error(problem):
    weight, seen, unseen = problem
    last, plain = list(range(0, ROWS, 2)), rounded(weight).dequantize()
    matrix, moved = quantize_in_groups(weight, summary_of(seen, weight), rounded, last)
    found = matrix.dequantize()
    found[last], plain[last] = moved[last], weight[last]
    assert (unseen @ (weight - found)).square().sum() < 0.3 * (unseen @ (weight - plain)).square().sum()


def test_scales_that_are_folded_into_the_rows_afterwards_change_no_code(problem):
    weight, seen, _ = problem
    summary, scales = summary_of(seen, weight), 2.0 ** torch.randint(-3, 4, (ROWS, 1))
    before, after = (quantize_in_groups(each, summary, rounded, ())[0] for each in (weight, weight * scales))
    assert torch.equal(before.codes, after.codes)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 300), st.floats(0, 12), st.floats(0, 1), st.integers(0, 99))
def test_no_row_is_moved_beyond_its_size_however_unequal_or_dead_the_rows(rows, tokens, spread, dead, seed):
    torch.manual_seed(seed)
    weight = torch.randn(rows, 64) * (torch.rand(rows, 1) >= dead / 2)
    gradients = torch.randn(tokens, 2) @ torch.randn(2, rows) * (spread * torch.randn(rows)).exp() * 1e-3
    summary = summary_of(gradients * (torch.rand(rows) >= dead), weight)
    matrix, moved = quantize_in_groups(weight, summary, rounded, ())
    assert torch.equal(matrix.codes, rounded(moved).codes)
    assert ((moved - weight).norm(dim=1) <= weight.norm(dim=1) + 1e-6).all()
