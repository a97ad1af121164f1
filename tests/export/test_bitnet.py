"""Ternary weights: exact, 2 bits each, and the same when widened."""

import pytest
import torch

from export.build import build
from export.calibration.layerwise import StoredModel
from export.checkpoint import Checkpoint
from export.families import define
from quantize.errors import QuantizationError
from quantize.formats import QuantizedMatrix
from quantize.ternary import store_ternary, ternary_linears
from runtime.bundle import Bundle
from tests.checkpoints import mean_kl
from tests.families import checkpoint_of, reference, torch_logits
from tests.programs import logits_in_calls, open_program, random_tokens

EDITIONS = ["bitnet", "bitnet master weights", "bitnet with dividing scales"]
TOKENS = random_tokens(200)


@pytest.mark.parametrize("columns", [40, 64, 256])
def test_packing_keeps_every_value(columns):
    signs = torch.randint(-1, 2, (5, columns), generator=torch.Generator().manual_seed(0))
    weight = signs * torch.tensor([0, 0.25, 3, 1.5, 2**-10])[:, None]
    matrix = store_ternary(weight)
    assert torch.equal(QuantizedMatrix.unpack(matrix.format, columns, matrix.pack()).dequantize(), weight)


def test_a_matrix_that_is_not_ternary_is_refused():
    with pytest.raises(QuantizationError, match="declared ternary"):
        store_ternary(torch.tensor([[1.0, 0.5]]))


@pytest.mark.parametrize("options", [{"quant": "awq"}, {"quant": "rtn", "max_size": "1GB"}], ids=str)
def test_no_setting_changes_a_sign_or_spends_more_than_two_bits(options, tmp_path, tmp_path_factory):
    checkpoint = checkpoint_of("bitnet master weights", tmp_path_factory)
    bundle = build(checkpoint, tmp_path / "bundle", calibration_tokens=512, olive=False, check=False, **options)
    definition = define(Checkpoint.open(checkpoint))
    stored = StoredModel(definition, torch.device("cpu"), bundle).load("layers.1").state_dict()
    linears = ternary_linears(definition.load("layers.1"))
    assert len(linears) == 4
    for key, linear in linears.items():
        torch.testing.assert_close(stored[key], linear.weight.data, rtol=2**-11, atol=0)  # a float16 scale
        assert bundle.manifest.tensors[f"layers.1.{key}.codes"].nbytes == linear.weight.numel() / 4


@pytest.mark.parametrize("program", ["cpu-fused", "cpu"])
def test_the_two_bit_kernel_and_widened_weights_compute_the_same(program, make_bundle, tmp_path_factory):
    checkpoint = checkpoint_of("bitnet", tmp_path_factory)
    bundle = make_bundle(checkpoint, "rtn")
    found = logits_in_calls(open_program(bundle, program), TOKENS, [190, *[1] * 10])
    assert mean_kl(torch_logits(checkpoint, TOKENS, bundle), found) < 2e-3


def test_two_bits_reach_only_the_kernels_that_are_fast_on_any_processor(make_bundle, tmp_path_factory):
    programs = Bundle.open(make_bundle(checkpoint_of("bitnet", tmp_path_factory), "rtn")).manifest.programs
    widened = {
        name for name, each in programs.items() if any(getattr(p, "form", "") == "widened" for p in each.ports.values())
    }
    assert (widened, programs["cpu-fused"].onnxruntime) == ({"dml", "dml-plain"}, (1, 29))


@pytest.mark.parametrize("edition", EDITIONS)
def test_leaving_out_the_rounding_of_activations_stays_within_the_stated_bound(edition, make_bundle, tmp_path_factory):
    checkpoint = checkpoint_of(edition, tmp_path_factory)
    found = logits_in_calls(open_program(make_bundle(checkpoint, "none", only="cpu"), "cpu"), TOKENS, [190, *[1] * 10])
    divergence = mean_kl(reference(checkpoint, rounds_activations=True)(TOKENS), found)
    print(f"mean KL {divergence:.1e}")
    assert 1e-8 < divergence < 1e-3
