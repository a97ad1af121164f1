"""Pictures through a whole bundle, against transformers, and what a build does with a checkpoint's tower."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as Backend

from export.build import build, model_bytes
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from runtime import DeltaportError, Model
from runtime.bundle.vision import Place, views
from runtime.engine.drafter import Drafter
from runtime.generation.loop import prefill
from runtime.generation.sampling import Sampling
from tests.checkpoints import VISION_TOKENS, edit_config, edit_tensors, mean_kl, read_tensors
from tests.drafts import Prediction
from tests.programs import model_on, open_program
from tests.sights import PREPROCESSOR, ROPE, Reference, chats, divergence, noise, save_seeing, saved, showing, wrapper

CHATS, GREEDY = chats(), Sampling(0)
pytestmark = pytest.mark.usefixtures("cpu_programs_only")


@pytest.fixture(scope="module")
def reference(seeing_checkpoint):
    return Reference(seeing_checkpoint)


@pytest.fixture(scope="module")
def exact(make_bundle, seeing_checkpoint):
    return Model.load(make_bundle(seeing_checkpoint, "none"), "cpu", 512)


def from_transformers(model, reference, messages):
    return divergence(model, messages, lambda _, reply: reference.logits(messages, reply), GREEDY)


@pytest.mark.parametrize("chat", CHATS)
def test_a_float_bundle_matches_transformers_from_the_file_on(exact, reference, chat):
    assert from_transformers(exact, reference, CHATS[chat]) < 1e-6


@pytest.mark.parametrize("program", ["dml", "dml-plain", "webgpu-fused", "webgpu", "webgpu-plain"])
def test_so_do_the_gpus_graphs(exact, reference, program):
    model = model_on(exact.bundle.folder, program, 512, provider="cpu", fast=True, widest=64)
    assert max(from_transformers(model, reference, CHATS[chat]) for chat in ("two", "scaled down")) < 1e-4


def test_so_does_a_model_with_experts(tmp_path):
    checkpoint = save_seeing(tmp_path / "checkpoint", experts=True)
    model = Model.load(build(checkpoint, tmp_path / "bundle", quant="none", check=False).folder, "cpu", 512)
    assert from_transformers(model, Reference(checkpoint), CHATS["two"]) < 1e-6


def test_swapped_axes_would_show(exact, reference, monkeypatch):
    of = Place.of
    monkeypatch.setattr(Place, "of", lambda key: of(key)._replace(row=of(key).column, column=of(key).row))
    exact.decoder.prefixes.clear()
    assert from_transformers(exact, reference, CHATS["later"]) > 1e-3
    exact.decoder.prefixes.clear()


def test_text_after_a_call_that_ended_in_a_picture_has_no_offsets(exact, reference):
    decoder, messages = open_program(exact.bundle.folder, "webgpu", provider="cpu", fast=True), CHATS["square"]
    prompt = exact.tokenizer.encode_chat(messages)
    decoder.runner.sight.look(views(prompt))
    list(prefill(decoder.runner, decoder.sequence, prompt[:20], [19]))
    assert list(decoder.generate([5, 6], GREEDY, 9)) == list(exact.generate([5, 6], 9, temperature=0, ignore_stop=True))


@torch.no_grad()
def test_the_draft_layer_reads_a_picture_at_its_positions(exact, reference, seeing_checkpoint):
    inputs, draft, seen = reference.inputs(CHATS["two"]), Prediction(rope_parameters=ROPE), {}
    stored = read_tensors(seeing_checkpoint)
    draft.load_state_dict({name: stored[f"mtp.{name.removeprefix('model.')}"] for name in draft.state_dict()})
    text = reference.model.model.language_model
    with text.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True):
        hidden = reference.model.model(**inputs, use_cache=False).last_hidden_state[0]
    guessed = draft(seen["inputs_embeds"][0, 1:], hidden[:-1], position_ids=seen["position_ids"][..., :-1])

    prompt, decoder = exact.tokenizer.encode_chat(CHATS["two"]), open_program(exact.bundle.folder, "cpu")
    drafter = Drafter(decoder.runner, decoder.sequence)
    decoder.runner.sight.look(views(prompt))
    for call in prefill(decoder.runner, decoder.sequence, prompt[:-1], [20, 50]):
        drafter.read(call, prompt[len(decoder.sequence)])
    tokens, shares = zip(*drafter.guess(), strict=True)
    expected = reference.model.lm_head(guessed[-1])[list(tokens)].softmax(0)
    np.testing.assert_allclose(np.divide(shares, sum(shares)), expected, rtol=1e-3)


@torch.no_grad()
def test_the_trained_checkpoint_with_a_tower_matches_transformers(tiny_checkpoint, tmp_path):
    folder, config = tmp_path / "checkpoint", transformers.AutoConfig.from_pretrained(tiny_checkpoint)
    tokenizer = Backend.from_file(str(tiny_checkpoint / "tokenizer.json"))
    tokenizer.add_special_tokens(VISION_TOKENS)
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(
        wrapper(config.get_text_config(), first_token=tokenizer.token_to_id(VISION_TOKENS[0]))
    )
    whole.config.save_pretrained(folder)
    tensors = {
        name: each + 0.1 * torch.randn_like(each) for name, each in whole.state_dict().items() if "visual" in name
    }
    for shard in tiny_checkpoint.glob("*.safetensors"):
        tensors |= load_file(shard)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        shutil.copy(tiny_checkpoint / name, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))

    model = Model.load(build(folder, tmp_path / "bundle", quant="none", check=False).folder, "cpu", 512)
    assert from_transformers(model, Reference(folder), CHATS["later"]) < 1e-6


def test_a_calibrated_build_keeps_the_tower_at_8_bits_within_its_size(seeing_checkpoint, reference, tmp_path):
    options = {"calibration_tokens": 512, "olive": False, "check": False, "max_size": 520_000}
    bundle = build(seeing_checkpoint, tmp_path / "bundle", **options)
    assert {matrix.bits for name, matrix in bundle.manifest.matrices.items() if name.startswith("vision.")} == {8}
    assert model_bytes(bundle) <= 520_000
    model, inputs = Model.load(bundle.folder, "cpu", 512), reference.inputs(CHATS["square"])
    tiles = [key for key in model.tokenizer.encode_chat(CHATS["square"]) if key < 0]
    model.decoder.runner.sight.look(views(tiles))
    found = np.stack(list(map(model.decoder.runner.sight.embedding, tiles)))
    expected = reference.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output.detach()
    assert np.linalg.norm(found - expected.numpy()) < 0.03 * expected.norm()
    with pytest.raises(DeltaportError, match="--no-vision leaves out"):
        build(seeing_checkpoint, tmp_path / "small", **options | {"max_size": 100_000})


def test_without_its_tower_a_bundle_is_the_same_for_text(seeing_checkpoint, exact, tmp_path):
    bundle = build(seeing_checkpoint, tmp_path / "bundle", quant="none", vision=False, check=False)
    model = Model.load(bundle.folder, "cpu", 512)
    assert not [name for name in bundle.manifest.tensors if "vision" in name]
    assert mean_kl(exact.logits([5, 6, 7]), model.logits([5, 6, 7])) < 1e-9
    assert (exact.can_see, model.can_see) == (True, False)
    with pytest.raises(DeltaportError, match="has no vision tower"):
        model.chat([showing(saved(noise(8, 8)))])


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: edit_config(folder, image_token_id=5), "lacks the special tokens"),
        (lambda folder: edit_config(folder, vision_config={"hidden_act": "relu"}), "hidden_act"),
        (lambda folder: edit_tensors(folder, {"model.visual.pos_embed.weight": None}), "lacks the tensor"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"patch_size": 14}'), "patch_size"),
    ],
)
def test_an_unusable_tower_is_named_and_stops_only_a_build_that_demands_it(
    seeing_checkpoint, tmp_path, caplog, spoil, reason
):
    spoil(folder := shutil.copytree(seeing_checkpoint, tmp_path / "checkpoint"))
    assert Source.open(folder, Settings.parse()).definition.tower is None
    assert reason in caplog.text
    with pytest.raises(DeltaportError, match=reason):
        build(folder, tmp_path / "bundle", vision=True)
