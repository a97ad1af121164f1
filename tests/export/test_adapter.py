"""LoRA adapters, against peft."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from export.build import build
from export.calibration.layerwise import FloatModel
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from runtime import DeltaportError, Model
from tests.checkpoints import llama, mean_kl, save_random
from tests.programs import random_tokens

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

TOKENS = random_tokens(40)
PATTERNS = {
    "target_modules": "all-linear",
    "use_rslora": True,
    "rank_pattern": {"up_proj": 2, r"layers\.1\..*down_proj": 16},
    "alpha_pattern": {"up_proj": 3, r"1\.mlp.gate_proj": 40},
    "modules_to_save": ["norm"],
}
CASES = {
    "patterns": PATTERNS,
    "the embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "the head": {"target_modules": ["lm_head"]},
    "both tables, tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a copy of the embedding": {"modules_to_save": ["embed_tokens"]},
    "a tied copy": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added tokens": {"added": 3},
    "added tokens in copies": {"added": 3, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added tokens, trained alone": {"added": 3, "trainable_token_indices": [290, TOKENS[3], 288]},
    "biases": {"bias": "all"},
}


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    config = llama(tie_word_embeddings=request.param, attention_bias=True)
    return save_random(config, tmp_path_factory.mktemp("base"))


@torch.no_grad()
def tune(base, folder, added=0, spread=0.05, **options):
    """Saves an adapter in which nothing has kept its first value, and returns some tokens with peft's logits."""
    torch.manual_seed(0)
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), TOKENS
    before = model(torch.tensor([tokens])).logits[0]
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added)
        tokens = [*tokens[:-1], model.config.vocab_size - 1]
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8} | options)).eval()
    for parameter in model.parameters():
        parameter += parameter.requires_grad * spread * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=bool(added) or "auto")
    logits = model(torch.tensor([tokens])).logits[0]
    assert mean_kl(before, logits[:, : before.shape[1]]) > 1e-3
    return tokens, logits.numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_merged_model_matches_peft(base, tmp_path, case):
    tokens, expected = tune(base, tmp_path, **CASES[case])
    model = FloatModel(Source.open(tmp_path).definition, torch.device("cpu"))
    assert mean_kl(expected, model.logits(*model.last_states([torch.tensor(tokens)], ""))) < 1e-8


@pytest.mark.parametrize("fixture", ["tiny_checkpoint", "smollm_checkpoint"])
def test_a_bundle_of_a_trained_model_matches_peft(fixture, request, tmp_path):
    tokens, expected = tune(request.getfixturevalue(fixture), tmp_path / "lora", spread=0.01, **PATTERNS)
    bundle = build(tmp_path / "lora", tmp_path / "bundle", quant="none", check=False, name="helper")
    model = Model.load(bundle.folder, "cpu", 64, speculate=False)
    assert (model.name, mean_kl(expected, model.logits(tokens)) < 1e-4) == ("helper", True)


def test_an_adapter_for_the_text_model_fits_a_base_with_a_tower(seeing_checkpoint, tmp_path):
    tokens, expected = tune(seeing_checkpoint, tmp_path / "lora", target_modules="all-linear")
    model = Model.load(build(tmp_path / "lora", tmp_path / "bundle", quant="none", check=False).folder, "cpu", 64)
    assert (model.can_see, mean_kl(expected, model.logits(tokens)) < 1e-8) == (True, True)


def test_the_adapters_own_tokens_and_template_count_and_its_base_can_be_named(base, tmp_path):
    tune(moved := shutil.copytree(base, tmp_path / "gone"), folder := tmp_path / "lora")
    shutil.rmtree(moved)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|new|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(DeltaportError, match=r"gone, is not here.*--base"):
        Source.open(folder)

    def prompt():
        chat = Source.open(folder / "adapter_config.json", Settings.parse(base=str(base))).chat
        return chat.tokenizer.encode_chat([{"role": "user", "content": "Hi"}])

    assert prompt()[0] == tokenizer.token_to_id("<|im_start|>")
    (folder / "chat_template.jinja").write_text("<|new|>{{ messages[0].content }}")
    assert prompt()[0] == tokenizer.token_to_id("<|new|>")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        (
            {"target_parameters": ["experts.gate_up_proj"], "layer_replication": [[0, 1]]},
            "layer_replication.*target_param",
        ),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_what_is_not_merged_is_refused_by_name(tmp_path, changes, cause):
    peft.LoraConfig().save_pretrained(tmp_path)
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    with pytest.raises(DeltaportError, match=cause):
        Source.open(tmp_path)


def test_another_base_and_a_pickle_are_refused(random_checkpoint, tmp_path):
    tune(save_random(llama(), tmp_path / "base"), folder := tmp_path / "lora")
    with pytest.raises(DeltaportError, match=r"lacks.*--base"):
        Source.open(folder, Settings.parse(base=str(random_checkpoint)))
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(DeltaportError, match="could run code"):
        Source.open(folder)
