"""Some rows of a matrix may be stored apart, at 8 bits."""

from dataclasses import replace

import pytest
import torch

from export.build import build, model_bytes
from export.layers import linear
from quantize.formats import Format
from quantize.layer import round_layer
from quantize.sensitivity import layer_costs
from tests.checkpoints import llama, mean_kl, qwen, reference, save_random
from tests.fine_rows import CALLS, TOKENS, build_with_fine_rows
from tests.programs import logits_in_calls, open_program, random_tokens

FORM = Format(4, 32, zeros=True)


@pytest.mark.parametrize("columns", [40, 64])
def test_they_are_exact_to_8_bits_and_take_the_bytes_that_were_planned(columns):
    weight, form = torch.randn(48, columns, generator=torch.manual_seed(0)), replace(FORM, fine_rows=(47, 0, 9))
    [result] = round_layer(torch.nn.Sequential(linear(weight)), {"0.weight": form})
    errors = (result.matrix.dequantize() - weight).abs().amax(1)
    assert torch.where(errors < 0.03)[0].tolist() == [0, 9, 47]
    assert torch.equal(result.matrix.dequantize(slice(5, None, 2)), result.matrix.dequantize()[5::2])
    assert {key: (x.dtype, x.shape) for key, x in result.matrix.pack().items()} == form.fields(48, columns)


def test_the_rows_that_the_loss_depends_on_are_offered_first():
    torch.manual_seed(0)
    layer, gradients = torch.nn.Sequential(linear(torch.randn(64, 64))), torch.randn(2, 50, 64)
    gradients[..., 1::4] *= 30
    costs = layer_costs(layer, layer, torch.randn(2, 50, 64), gradients, {"0.weight": [FORM]}, False)["0.weight"]
    [quarter] = (form for form in costs if len(form.fine_rows) == 16)
    assert sorted(quarter.fine_rows) == list(range(1, 64, 4))
    assert costs[quarter] < 0.01 * costs[FORM]


@pytest.mark.parametrize("quant", ["rtn", "awq"])
def test_every_program_computes_the_stored_weights(tmp_path, monkeypatch, quant):
    checkpoint = save_random(qwen(), tmp_path / "checkpoint")
    options, text = {"quant": quant, "calibration_tokens": 512}, random_tokens(400)
    uniform = build(checkpoint, tmp_path / "uniform", olive=False, check=False, **options)
    bundle, expected = build_with_fine_rows(checkpoint, tmp_path / "bundle", monkeypatch, **options)
    usual, fine = (logits_in_calls(open_program(each.folder, "cpu-plain"), text, [400]) for each in (uniform, bundle))
    exact = reference(checkpoint)(text)
    assert mean_kl(exact, fine) < mean_kl(exact, usual)
    for program, bound in {"cpu-plain": 1e-6, "dml-plain": 1e-6, "dml": 2e-3, "webgpu": 2e-3}.items():
        found = logits_in_calls(open_program(bundle.folder, program, 64, provider="cpu"), TOKENS, CALLS)
        assert mean_kl(expected, found) < bound, program


def test_a_thorough_build_keeps_the_default_size(tmp_path):
    checkpoint = save_random(llama(), tmp_path / "checkpoint")
    options = {"calibration_tokens": 1024, "olive": False, "check": False}
    usual, thorough = (build(checkpoint, tmp_path / str(on), thorough=on, **options) for on in (False, True))
    assert model_bytes(thorough) <= model_bytes(usual)
    assert thorough.manifest.build["settings"]["thorough"]
    assert thorough.manifest.matrices != usual.manifest.matrices
