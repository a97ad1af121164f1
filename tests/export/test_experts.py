"""Experts are built one at a time, and a call runs only those that its tokens chose."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from export.build import build
from export.calibration.experts import FEWEST_TOKENS, Traffic
from export.calibration.layerwise import StoredModel, run_layer
from export.layers import Experts
from export.pipeline.assemble import assemble
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from export.pipeline.weights import write_weights
from export.pipeline.workspace import Workspace
from quantize.corpus import built_in_calibration
from runtime import Model
from runtime.bundle import WEIGHTS, Bundle
from runtime.errors import DeltaportError
from tests.checkpoints import mean_kl
from tests.families import checkpoint_of, held_out_tokens, torch_logits
from tests.faults import graph_file, rewrite
from tests.programs import logits_in_calls, open_program, random_tokens

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

FAST = {"calibration_tokens": 1024, "olive": False, "check": False}


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """Nemotron-H, whose router never picks expert 0 or 1 of its five."""
    folder = shutil.copytree(checkpoint_of("nemotron-h", tmp_path_factory), tmp_path_factory.mktemp("moe") / "copy")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["backbone.layers.3.mixer.gate.e_score_correction_bias"][:2] = -10
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_calibration_reads_each_expert_once_and_holds_few(tmp_path, tmp_path_factory, monkeypatch):
    read, made, alive = Experts.expert, [], []

    def watched(experts, index):
        expert = read(experts, index)
        made.append(weakref.ref(expert))
        alive.append(sum(each() is not None for each in made))
        return expert

    monkeypatch.setattr(Experts, "expert", watched)
    source, settings = Source.open(checkpoint_of("qwen3.5-moe", tmp_path_factory)), Settings(calibration_tokens=1024)
    with Workspace.claim(tmp_path / "bundle") as workspace:
        key = write_weights(source, settings, workspace)
        assert len(made) == 3 * 40  # two layers and the draft layer
        assemble(source, settings, workspace, key)
    assert max(alive) <= 2


def test_the_calibration_streams_get_every_experts_output(tmp_path, tmp_path_factory):
    """The build's figure for each layer must be what whole runs of the float and the stored layer give."""
    checkpoint = checkpoint_of("qwen3-next", tmp_path_factory)
    bundle, source = build(checkpoint, tmp_path / "bundle", **FAST), Source.open(checkpoint)
    stored = StoredModel(source.definition, torch.device("cpu"), bundle)
    windows = [source.definition.embed(tokens) for tokens in source.windows(built_in_calibration(), 512, 2)]
    exact = windows
    for part in stored.layers:
        expected = torch.cat(exact := [run_layer(source.definition.load(part), x) for x in exact])
        windows = [run_layer(stored.load(part), x) for x in windows]
        error = ((torch.cat(windows) - expected).norm(dim=1) / expected.norm(dim=1)).mean().item()
        assert bundle.manifest.build["layer_errors"][part] == pytest.approx(error, rel=0.01)


def test_an_expert_is_calibrated_on_its_own_tokens_and_enough_others():
    chosen = torch.zeros(1000, 1, dtype=torch.long)
    chosen[[5, 701]] = 1
    traffic = Traffic(torch.empty(1000, 0), chosen, torch.ones(1000, 1))
    assert [len(traffic.sample(index)) for index in range(3)] == [998, FEWEST_TOKENS, FEWEST_TOKENS]
    assert {5, 701} < set(traffic.sample(1).tolist())


def test_an_expert_that_no_token_reaches_is_still_quantized_well(lopsided, tmp_path):
    definition = Source.open(lopsided).definition
    stored = StoredModel(definition, torch.device("cpu"), build(lopsided, tmp_path / "bundle", **FAST))
    x = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    found, expected = (
        layer.branch.experts.expert(0)(layer.norm(x))
        for layer in (stored.load("layers.3"), definition.load("layers.3"))
    )
    assert (found - expected).norm() < 0.25 * expected.norm()


def test_experts_that_are_not_chosen_are_not_computed(lopsided, make_bundle, tmp_path):
    """A share of 0 would not hide their NaN."""
    bundle = Bundle.open(shutil.copytree(make_bundle(lopsided, "rtn"), tmp_path / "bundle"))
    stored = bundle.manifest.tensors["layers.3.branch.experts.up.weight.scales"]
    scales = np.memmap(bundle.folder / WEIGHTS, stored.dtype, "r+", stored.offset, stored.shape)
    scales[: len(scales) * 2 // 5] = np.nan
    scales.flush()
    del scales
    rewrite(bundle.folder / WEIGHTS, (bundle.folder / WEIGHTS).read_bytes())
    found, expected = (
        logits_in_calls(open_program(folder, "cpu"), random_tokens(42), [40, 1, 1])
        for folder in (bundle.folder, make_bundle(lopsided, "rtn"))
    )
    assert np.array_equal(found, expected)


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3-next", {}), ("kimi-linear", {"zero_points": False, "block": 16})], ids=str
)
def test_the_cpus_kernel_for_experts_is_as_exact_as_branches(family, options, tmp_path, tmp_path_factory):
    """Both round their activations to 8 bits. The build has checked both in float32."""
    checkpoint, tokens = checkpoint_of(family, tmp_path_factory), random_tokens(90)
    folder = build(checkpoint, tmp_path / "bundle", quant="rtn", **options, **FAST).folder
    expected = torch_logits(checkpoint, tokens, folder)
    fused, branched = (
        mean_kl(expected, logits_in_calls(open_program(folder, program), tokens, [80, 1, 1, 8]))
        for program in ("cpu-experts", "cpu-fused")
    )
    assert b"QMoE" in graph_file(folder, "cpu-experts", "body").read_bytes()
    assert fused < 1.2 * branched


def test_a_size_limit_with_room_to_spare_goes_to_the_experts_too(tmp_path, tmp_path_factory):
    checkpoint = checkpoint_of("kimi-linear", tmp_path_factory)
    bundle = build(checkpoint, tmp_path / "bundle", quant="rtn", max_size="1GB", **FAST)
    assert {matrix.bits for name, matrix in bundle.manifest.matrices.items() if ".experts." in name} == {8}
    tokens = held_out_tokens(checkpoint)
    assert mean_kl(torch_logits(checkpoint, tokens), Model.load(bundle.folder, "cpu").logits(tokens)) < 2e-3


def test_a_draft_layer_with_experts_changes_no_token(make_bundle, tmp_path_factory):
    bundle = make_bundle(checkpoint_of("qwen3.5-moe", tmp_path_factory), "none", only="cpu")
    drafting, plain = (Model.load(bundle, "cpu", speculate=speculate) for speculate in (True, False))
    assert drafting.decoder.drafter
    replies = [list(model.generate([1, 2, 3], 30, temperature=0, ignore_stop=True)) for model in (drafting, plain)]
    assert replies[0] == replies[1]


def test_more_active_experts_than_there_are_is_refused(lopsided, tmp_path):
    folder = shutil.copytree(lopsided, tmp_path / "copy")
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": 6}))
    with pytest.raises(DeltaportError, match="num_experts_per_tok is more than n_routed_experts"):
        Source.open(folder)
