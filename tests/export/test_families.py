"""What every family must show on the CPU. tests/gpu/test_families.py has the rest."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from export.build import build
from export.calibration.layerwise import run_layer
from export.checkpoint import Checkpoint
from export.families import FAMILIES as SUPPORTED
from export.families import define
from export.graphs.targets import TARGETS
from quantize.scales import fold_scales
from runtime import Model
from runtime.bundle import Bundle
from runtime.errors import DeltaportError
from tests.checkpoints import edit_config, mean_kl
from tests.families import (
    FAMILIES,
    VARIANTS,
    Family,
    checkpoint_of,
    held_out_tokens,
    minimax_hub,
    reference,
    reuse_divergence,
    torch_logits,
)
from tests.programs import logits_in_calls, open_program, random_tokens

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

TOKENS, CALLS = random_tokens(300), [277, 1, 1, 1, 5, 12, 1, 1, 1]
every_family = pytest.mark.parametrize("checkpoint", FAMILIES, indirect=True)
every_layout = pytest.mark.parametrize("checkpoint", FAMILIES | VARIANTS, indirect=True)


@pytest.fixture
def checkpoint(request, tmp_path_factory):
    return checkpoint_of(request.param, tmp_path_factory)


def test_the_table_covers_every_family():
    assert {SUPPORTED[family.config.model_type] for family in FAMILIES.values()} == set(SUPPORTED.values())


@every_layout
def test_the_float_bundle_matches_transformers(checkpoint, make_bundle):
    bundle, expected = make_bundle(checkpoint, "none", only="cpu"), reference(checkpoint)(TOKENS)
    for program in ("cpu", "cpu-fused"):
        found = logits_in_calls(open_program(bundle, program), TOKENS, CALLS)
        print(f"{program}: mean KL {mean_kl(expected, found):.1e}")
        assert max(mean_kl(expected, found), mean_kl(expected[CALLS[0] :], found[CALLS[0] :])) < 1e-4


@every_layout
@torch.no_grad()
def test_awq_scales_leave_each_layer_unchanged(checkpoint):
    definition, generator = define(Checkpoint.open(checkpoint)), torch.Generator().manual_seed(0)
    x = torch.randn(20, definition.hidden, generator=generator)
    for index in range(definition.depth):
        layer = definition.load(f"layers.{index}")
        before = run_layer(layer, x)
        groups = [group for module in layer.modules() for group in getattr(module, "scale_groups", list)()]
        for group in groups:
            scales = 0.5 + 2 * torch.rand(len(group.folds[0].tensor), generator=generator)
            fold_scales(group.folds, scales)
            for reader in group.readers:
                reader.weight.mul_(scales if group.channels is None else scales[group.channels])
        assert groups
        torch.testing.assert_close(run_layer(layer, x), before, rtol=1e-4, atol=1e-4)


@every_family
def test_the_calibrated_bundle_computes_its_stored_weights_and_beats_rounding(checkpoint, make_bundle, tmp_path):
    bundle = build(checkpoint, tmp_path / "awq", calibration_tokens=4096, olive=False, check=False)
    tokens = held_out_tokens(checkpoint)
    exact, stored, rounded = (
        torch_logits(checkpoint, tokens, folder) for folder in (None, bundle.folder, make_bundle(checkpoint, "rtn"))
    )
    assert mean_kl(stored, logits_in_calls(open_program(bundle.folder, "cpu-plain"), tokens, CALLS)) < 1e-4
    print(f"KL {mean_kl(exact, stored):.4f} against {mean_kl(exact, rounded):.4f}")
    assert mean_kl(exact, stored) < mean_kl(exact, rounded)
    assert Model.load(bundle.folder, "cpu").notes == []


@every_family
def test_it_has_every_program(checkpoint, make_bundle):
    """The build refuses or leaves out graphs that a GPU would not run whole."""
    manifest = Bundle.open(make_bundle(checkpoint, "rtn")).manifest
    routed = any(".experts." in name for name in manifest.matrices)
    assert list(manifest.programs) == [name for name in TARGETS if routed or name != "cpu-experts"]


@every_family
def test_a_resumed_chat_gives_the_logits_of_a_cold_start(checkpoint, make_bundle):
    assert reuse_divergence(Model.load(make_bundle(checkpoint, "none", only="cpu"), "cpu")) < 1e-8


@every_family
def test_missing_or_spare_tensors_are_refused_by_name(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    tensors = load_file(checkpoint / "model.safetensors")
    lost = sorted(name for name in tensors if ".layers.1." in name and name.endswith("weight"))[1]
    damaged = {lost: {n: t for n, t in tensors.items() if n != lost}, "spare": tensors | {"spare": torch.ones(1)}}
    for name, contents in damaged.items():
        save_file(contents, folder / "model.safetensors")
        with pytest.raises(DeltaportError, match=name):
            define(Checkpoint.open(folder))


@pytest.mark.parametrize("model_type", ["minimax_m1", "minimax_text_01"])
def test_minimaxs_own_layout_is_the_model_that_transformers_saves(model_type, tmp_path, tmp_path_factory):
    folder = Family(FAMILIES["minimax"].config, minimax_hub).save(tmp_path)
    edit_config(folder, model_type=model_type)
    assert mean_kl(reference(checkpoint_of("minimax", tmp_path_factory))(TOKENS), torch_logits(folder, TOKENS)) < 1e-8


def test_minimax_rotates_only_the_channels_that_its_config_names():
    saved = FAMILIES["minimax"].config.to_diff_dict()
    hub = {"rotary_dim": 16, "postnorm": True, "shared_intermediate_size": 0, "shared_moe_mode": "sigmoid"}
    whole, half = (SUPPORTED["minimax"].parse(fields).frequencies for fields in (saved, saved | hub))
    torch.testing.assert_close(half, whole[::2])
