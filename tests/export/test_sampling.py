import json
import shutil

import pytest
import torch
import transformers

from export.tokenizer import ChatFiles
from runtime import Model
from tests.checkpoints import edit_config

QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5}
REASONING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}
DENSE, LATER = {"model_type": "qwen3_5"}, {"model_type": "qwen3_5", "text_config": {"output_gate_type": "swish"}}
OWN = {"temperature": 0.3, "top_p": 0.5}


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    folder = shutil.copytree(random_checkpoint, tmp_path / "copy")
    (folder / "generation_config.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("config", "generation", "usual", "reasoning"),
    [
        ({"model_type": "llama"}, {}, {"temperature": 1, "top_k": 50, "top_p": 1}, {}),
        ({"model_type": "llama"}, OWN | {"top_k": None}, OWN | {"top_k": 50}, {}),
        (DENSE, {}, QWEN, REASONING),
        (LATER, {}, QWEN, REASONING | {"presence_penalty": 0}),
        (DENSE, REASONING | {"do_sample": True}, QWEN, REASONING | {"presence_penalty": 0}),
        ({"model_type": "qwen3_5_moe"}, REASONING | {"do_sample": True}, QWEN, REASONING),
        (DENSE, REASONING | {"temperature": 0.6}, QWEN, REASONING | {"temperature": 0.6, "presence_penalty": 0}),
        (DENSE, OWN, QWEN | OWN, {}),
    ],
)
def test_sampling_comes_from_the_checkpoint_then_the_card(folder, config, generation, usual, reasoning):
    (folder / "generation_config.json").write_text(json.dumps(generation))
    settings = ChatFiles.read(folder, config).settings
    assert settings.sampling == usual
    assert settings.sampling | settings.thinking_sampling == usual | reasoning


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("generation_config.json", {"do_sample": False, "temperature": 0.6}),
        ("config.json", {"do_sample": False, "repetition_penalty": 1.1}),
    ],
)
def test_a_greedy_checkpoint_gives_transformers_tokens(folder, make_bundle, file, options):
    if file == "config.json":
        edit_config(folder, **options)
    else:
        (folder / file).write_text(json.dumps(options))
    model, prompt = Model.load(make_bundle(folder, "none", only="cpu"), "cpu"), list(range(40, 60))
    unused = list(range(model.bundle.manifest.vocabulary, model.bundle.manifest.table_rows))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=40, suppress_tokens=unused)[0, 20:].tolist()
    assert list(model.generate(prompt, 40)) == expected
    assert model.sampling(thinking=True) == model.sampling()
