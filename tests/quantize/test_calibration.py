import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from quantize.budget import LADDER
from quantize.errors import QuantizationError
from quantize.feedback import ErrorFeedback
from quantize.formats import Format
from quantize.groups import Fold, ScaleGroup
from quantize.layer import LayerCalibration, quantized_linears, round_layer
from quantize.moments import Moments
from quantize.products import FastLinears
from quantize.rounding import round_to_nearest
from quantize.scales import LARGEST_SCALE, search_scales
from quantize.sensitivity import layer_costs
from quantize.tables import search_grids

FORM = Format(4, 32, zeros=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def correlated(tokens, columns):
    return torch.randn(tokens, 8) @ torch.randn(8, columns) + 0.3 * torch.randn(tokens, columns)


def moments_of(x):
    moments = Moments(x.shape[1], "cpu")
    moments.add(x)
    return moments


def output_error(x, weight, matrix):
    return (x @ (weight - matrix.dequantize()).T).square().sum()


class Toy(nn.Module):
    """Has each kind of fold: a gain with loud channels, a float reader, and squared rows that two columns share."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(64).mul(1.5).exp())
        self.up, self.gate, self.down = nn.Linear(64, 48), nn.Linear(64, 1), nn.Linear(96, 64)
        self.gate.storage = "float"
        self.requires_grad_(False)

    def forward(self, x):
        read = x * self.gain
        return x + self.down(self.up(read).square().repeat(1, 2)) * self.gate(read).sigmoid()

    def scale_groups(self):
        rows = Fold(self.up.weight, 0.5), Fold(self.up.bias, 0.5)
        return [
            ScaleGroup((self.up, self.gate), (Fold(self.gain),)),
            ScaleGroup((self.down,), rows, torch.arange(96) % 48),
        ]


def calibrated(layer, x, form):
    layer = copy.deepcopy(layer)
    calibration = LayerCalibration(layer)
    with calibration.observing():
        layer(x)
    return layer, list(calibration.quantize(dict.fromkeys(quantized_linears(layer), form)))


def test_moments_match_their_definition_across_panels():
    x = torch.randn(40, 1100)
    moments = moments_of(x[:25])
    moments.add(x[25:])
    torch.testing.assert_close(moments.second, x.T @ x, atol=1e-3, rtol=0)


def test_fast_linears_compute_what_plain_ones_do():
    layer, x = nn.Linear(300, 200), torch.randn(300, 100).T
    with FastLinears():
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


def test_activations_that_overflow_are_refused():
    with pytest.raises(QuantizationError, match="not finite"):
        ErrorFeedback(moments_of(torch.full((4, 32), 1e30)), FORM)


@pytest.mark.parametrize("form", LADDER, ids=str)
def test_feedback_beats_rounding_on_tokens_that_it_never_saw(form):
    seen, unseen = correlated(2048, 200).chunk(2)  # no block divides 200
    weight = torch.randn(40, 200)
    matrix = ErrorFeedback(moments_of(seen), form).quantize(weight)
    assert output_error(unseen, weight, matrix) < 0.3 * output_error(unseen, weight, round_to_nearest(weight, form))
    assert matrix.codes.max() <= form.top


def test_feedback_gives_the_codes_of_gptq_with_an_explicit_inverse():
    x, weight = correlated(256, 96).double(), torch.randn(12, 96)
    moments = moments_of(x.float())
    rounder = ErrorFeedback(moments, FORM)
    matrix = rounder.quantize(weight)

    second = x.T @ x
    inverse = torch.linalg.inv(second + moments.damping * torch.eye(96))
    work, expected = weight.double(), torch.empty(12, 96, dtype=torch.float64)
    for j in rounder.order.tolist():
        scale, zero = matrix.scales[:, j // 32].double(), matrix.zeros[:, j // 32].double()
        expected[:, j] = matrix.dequantize()[:, j]  # go on from the same codes, so that one tie spoils no others
        nearest = ((work[:, j] / scale).round() + zero).clamp(0, 15)
        # The scale is refitted after the codes are chosen, which can tip a weight that lay near a boundary.
        assert (nearest == matrix.codes.flatten(1)[:, j]).sum() >= 9
        work = work - torch.outer((work[:, j] - expected[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 80), st.integers(0, 6), st.sampled_from([0, 0.5, 1]), st.sampled_from(LADDER))
def test_dead_channels_and_singular_moments_leave_the_weights_close(columns, tokens, alive, form):
    torch.manual_seed(columns)
    x = torch.randn(tokens, columns) * (torch.rand(columns) < alive)
    weight = torch.randn(8, columns) * (torch.arange(8) > 0)[:, None]
    moments = moments_of(x)
    found = ErrorFeedback(moments, form).quantize(weight).dequantize()
    assert (found - weight).norm() <= 0.25 * weight.norm()
    assert found[0].abs().max() < 1e-6
    scales = search_scales([(weight, form)], moments)
    assert ((scales >= 1 / LARGEST_SCALE) & (scales <= LARGEST_SCALE)).all()


@pytest.mark.parametrize("zeros", [True, False])
def test_the_clipping_search_alone_beats_rounding(zeros):
    weight, form = torch.randn(50, 100), Format(4, 32, zeros)  # a search of 128 grids leaves 0.9 of the error
    x = torch.eye(100)
    assert output_error(x, weight, search_grids(weight, form)) < 0.92 * output_error(
        x, weight, round_to_nearest(weight, form)
    )


def test_scales_protect_the_columns_of_loud_channels():
    x, weight = torch.randn(512, 64), torch.randn(32, 64)
    x[:, 5] *= 50
    scales = search_scales([(weight, FORM)], moments_of(x))
    assert scales.argmax() == 5
    scaled = output_error(x / scales, weight * scales, round_to_nearest(weight * scales, FORM))
    assert scaled < 0.3 * output_error(x, weight, round_to_nearest(weight, FORM))


def test_folding_changes_the_parameters_but_not_the_function():
    layer, x = Toy(), torch.randn(512, 64)
    layer.up.weight[::7] *= 4
    folded, results = calibrated(layer, x, Format(8, 16, zeros=False))
    assert [result.name for result in results] == ["up.weight", "down.weight"]
    assert not torch.allclose(folded.gain, layer.gain, rtol=0.1)
    assert not torch.allclose(folded.up.bias, layer.up.bias, rtol=0.05)
    assert (folded(x) - layer(x)).norm() < 0.01 * layer(x).norm()


def test_a_calibrated_layer_is_closer_than_a_rounded_one():
    layer, (seen, unseen) = Toy(), correlated(2048, 64).chunk(2)
    rounded = copy.deepcopy(layer)
    for result in round_layer(layer, dict.fromkeys(quantized_linears(layer), FORM)):
        rounded.get_parameter(result.name).copy_(result.matrix.dequantize())
    found, results = calibrated(layer, seen, FORM)
    assert (found(unseen) - layer(unseen)).norm() < 0.5 * (rounded(unseen) - layer(unseen)).norm()
    assert all(torch.equal(found.get_parameter(result.name), result.matrix.dequantize()) for result in results)


def test_sensitivity_predicts_the_divergence_that_rounding_causes():
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)).requires_grad_(False)
    x = 2 * torch.randn(8, 1024, 64)
    expected = (4 * model(x)).softmax(-1)
    drawn = nn.functional.one_hot(torch.multinomial(expected.flatten(0, 1), 1).view(8, -1), 64)
    forms = {name: [FORM, Format(8, 32, zeros=False)] for name in quantized_linears(model)}
    costs = layer_costs(model, model, x, 4 * (expected - drawn), forms, calibrated=False)
    for name, by_form in costs.items():
        for form, predicted in by_form.items():
            rounded = copy.deepcopy(model).double()
            results = round_layer(model, dict.fromkeys(costs, FORM) | {name: form})
            matrices = {result.name: result.matrix for result in results}
            rounded.get_parameter(name).copy_(matrices[name].dequantize())
            p, q = ((4 * each.double()(x.double())).log_softmax(-1) for each in (copy.deepcopy(model), rounded))
            assert predicted == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.2)
