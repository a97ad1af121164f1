"""The genai format, in its real clients. tests/webgpu/test_genai.py has the GPU."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest
import transformers

from export.build import build, model_bytes, summary
from export.families import FAMILIES as SUPPORTED
from export.genai.config import TYPES
from export.genai.session import Reader
from export.graphs import decoder
from runtime import DeltaportError
from runtime.providers.device import VERSION
from tests.checkpoints import edit_config, mean_kl, reference
from tests.families import checkpoint_of
from tests.genai import TRAINED, chat, check_trained
from tests.programs import random_tokens

pytestmark = pytest.mark.skipif(VERSION < (1, 25, 1), reason="this version of ONNX Runtime has no fused scan")
every_family = pytest.mark.parametrize("family", ["qwen3.5", "llama", "qwen2.5", "qwen3"])


@pytest.fixture
def checkpoint(random_checkpoint, tmp_path):
    """One that a test may change."""
    return shutil.copytree(random_checkpoint, tmp_path / "checkpoint")


@every_family
def test_a_plain_session_matches_transformers(family, make_bundle, tmp_path_factory):
    checkpoint, tokens = checkpoint_of(family, tmp_path_factory), random_tokens(100)
    reader = Reader(ort.InferenceSession(make_bundle(checkpoint, "none", "genai") / "model.onnx"))
    found = np.concatenate([reader.read(call) for call in np.split(np.array(tokens, np.int64), [70, 71, 72, 99])])
    np.testing.assert_allclose(found, reference(checkpoint)(tokens)[:, : found.shape[1]], atol=2e-3)


@every_family
def test_genai_matches_transformers_over_two_turns(family, make_bundle, tmp_path_factory):
    checkpoint = checkpoint_of(family, tmp_path_factory)
    said = chat(make_bundle(checkpoint, "none", "genai"), ["Longer than a chunk. " * 15, "And on?"])
    assert len(said.prompt) > 256
    assert mean_kl(said.rows(reference(checkpoint)(said.tokens)), said.logits) < 1e-7


@pytest.mark.parametrize("fixture", TRAINED)
def test_genai_chats_with_the_logits_of_the_bundle(fixture, request):
    said = check_trained(fixture, request)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(request.getfixturevalue(fixture))
    messages = [{"role": "user", "content": next(iter(TRAINED[fixture]))}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False, tokenize=False)
    assert said.prompt == tokenizer.encode(text)


def test_a_build_keeps_to_its_size_reports_and_replaces_its_own_folder(random_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = build(random_checkpoint, format="genai", quant="rtn", check=False)
    limit = model_bytes(first) + 20_000
    built = build(random_checkpoint, format="genai", quant="rtn", max_size=limit, calibration_tokens=512)
    assert built.folder == first.folder == tmp_path / f"{random_checkpoint.name}-rtn-genai"
    assert limit - 20_000 < model_bytes(built) <= limit
    assert 0 < built.manifest.build["check"]["scores"]["kl"] < 0.1
    assert "> What is a violin?" in summary(built)
    assert "onnxruntime_genai.Model(" in summary(built)


def test_a_faulty_graph_is_not_published(random_checkpoint, tmp_path, monkeypatch):
    recur = decoder.DecoderStep.recur
    monkeypatch.setattr(decoder.DecoderStep, "recur", lambda *arguments: recur(*arguments) + 0.1)
    with pytest.raises(DeltaportError, match="'genai' differ from PyTorch in layers"):
        build(random_checkpoint, tmp_path / "out", format="genai", quant="none")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("generation", "search"),
    [
        ({"do_sample": False}, {"do_sample": False, "top_k": 1, "temperature": 1}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 5}, {"do_sample": True, "top_k": 5, "temperature": 0.6}),
    ],
)
def test_genai_gets_the_checkpoints_sampling(checkpoint, tmp_path, generation, search):
    (checkpoint / "generation_config.json").write_text(json.dumps(generation))
    folder = build(checkpoint, tmp_path / "out", format="genai", quant="none", check=False).folder
    assert json.loads((folder / "genai_config.json").read_bytes())["search"].items() >= search.items()


@pytest.mark.parametrize("model_type", sorted(SUPPORTED.keys() - TYPES.keys()))
def test_other_families_are_refused_by_name_before_any_work(checkpoint, tmp_path, model_type):
    edit_config(checkpoint, model_type=model_type)
    with pytest.raises(DeltaportError, match=f"--format genai does not support model_type '{model_type}'"):
        build(checkpoint, tmp_path / "out", format="genai")
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize("option", [{"draft": True}, {"definition": "model.py"}])
def test_options_that_only_a_bundle_has_are_refused(random_checkpoint, tmp_path, option):
    with pytest.raises(DeltaportError, match=f"--format genai .* --{next(iter(option))}"):
        build(random_checkpoint, tmp_path / "out", format="genai", **option)


def test_a_model_without_a_stop_token_is_refused(checkpoint, tmp_path):
    edit_config(checkpoint, eos_token_id=None)
    for name in ("generation_config.json", "tokenizer_config.json", "chat_template.jinja"):
        (checkpoint / name).unlink()
    with pytest.raises(DeltaportError, match="needs a stop token"):
        build(checkpoint, tmp_path / "out", format="genai")
