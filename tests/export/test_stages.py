"""A stage's last matrix takes back error that the stream already has."""

import copy

import pytest
import torch

from export.calibration.layerwise import run_layer
from export.calibration.stages import StageCalibration, stages
from export.layers import MLP, Block, Residual, RMSNorm, linear
from quantize.formats import Format
from quantize.layer import quantized_linears


class Doubled(MLP):
    def forward(self, x, step=None):
        return 2 * super().forward(x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def residual(kind=MLP):
    branch = kind(linear(torch.randn(128, 32) / 6), linear(torch.randn(32, 64) / 8))
    return Residual(RMSNorm(torch.ones(32), 1e-6), branch)


def calibrate(stage, stream, reference, bits=8):
    original, formats = copy.deepcopy(stage), dict.fromkeys(quantized_linears(stage), Format(bits, 32, zeros=False))
    return list(StageCalibration("stage", stage, formats, {}, lambda: original, stream, reference).quantize())


def test_an_error_that_its_input_predicts_shrinks_on_other_tokens():
    exact, unseen, stage = torch.randn(64, 512, 32) + 3, torch.randn(512, 32) + 3, residual()
    expected, shift = run_layer(stage, unseen), 0.1 * torch.randn(32)
    before = (run_layer(stage, unseen + shift) - expected).norm()
    calibrate(stage, exact + shift, exact)
    assert (run_layer(stage, unseen + shift) - expected).norm() < 0.3 * before


def test_noise_in_a_short_text_is_not_learned():
    exact, unseen, stage = torch.randn(1, 64, 32), torch.randn(512, 32), residual()
    expected = run_layer(stage, unseen)
    calibrate(stage, exact + 0.3 * torch.randn_like(exact), exact)
    assert (run_layer(stage, unseen) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("kind", [MLP, Doubled])
def test_both_streams_end_as_whole_runs_would_leave_them(kind):
    """Also where the last matrix's output is not what the stage adds."""
    reference, stage = torch.randn(4, 512, 32), residual(kind)
    stream = reference + 0.1
    inputs, expected = stream.clone(), torch.stack([run_layer(stage, x) for x in reference])
    results = calibrate(stage, stream, reference, bits=4)
    assert [result.name for result in results] == ["branch.up.weight", "branch.down.weight"]
    torch.testing.assert_close(reference, expected)
    torch.testing.assert_close(stream, torch.stack([run_layer(stage, x) for x in inputs]), atol=5e-3, rtol=0)


def test_only_a_block_of_residuals_is_taken_apart():
    assert list(stages(Block(a=residual(), b=residual()))) == ["a", "b"]
    assert list(stages(Block(a=residual(), b=residual().branch))) == list(stages(residual())) == [""]
