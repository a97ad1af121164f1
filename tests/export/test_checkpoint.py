import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from export.build import build
from export.checkpoint import INDEX, Checkpoint
from export.families import define
from runtime import DeltaportError
from tests.checkpoints import edit_config, edit_tensors, llama, mean_kl, qwen, read_tensors, reference, save_random
from tests.families import checkpoint_of, torch_logits
from tests.programs import logits_in_calls, open_program, random_tokens

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    return shutil.copytree(random_checkpoint, tmp_path / "модель 模型")


def write_index(folder, shard):
    (folder / WEIGHTS).unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: shard}}))


def add_files(folder, *names):
    for name in names:
        (folder / name).write_text("{}")


def assert_like_transformers(folder, original=None):
    """`original` is the same model in a form that transformers loads."""
    tokens = random_tokens(40)
    assert mean_kl(reference(original or folder)(tokens), torch_logits(folder, tokens)) < 1e-8


FAULTS = {
    "model_type 'gpt2' is not supported": lambda f: edit_config(f, model_type="gpt2"),
    "sliding_window": lambda f: edit_config(f, sliding_window=128),
    "hidden_act": lambda f: edit_config(f, hidden_act="gelu"),
    "rope_type": lambda f: edit_config(f, rope_parameters={"rope_type": "longrope"}),
    "same for every kind of layer": lambda f: edit_config(f, rope_parameters={"full_attention": {"rope_theta": 5}}),
    "linear scaling needs a factor": lambda f: edit_config(f, rope_scaling={"type": "linear"}),
    "is_causal": lambda f: edit_config(f, is_causal=False),
    "PEFT adapter beside": lambda f: add_files(f, "adapter_config.json", "adapter_model.safetensors"),
    "LoRA adapter": lambda f: edit_tensors(f, {"model.layers.0.mlp.up_proj.lora_A.default.weight": torch.ones(2)}),
    f"two versions of {NORM}": lambda f: edit_tensors(f, {f"module.{NORM}": torch.ones(64)}),
    "lacks the tensor lm_head": lambda f: edit_tensors(f, {HEAD: None}),
    "inv_freq differs": lambda f: edit_tensors(f, {"model.rotary_emb.inv_freq": torch.ones(8)}),
    "already quantized .quantization_config": lambda f: edit_config(f, quantization_config={"quant_method": "awq"}),
    "num_hidden_layers.*1024": lambda f: edit_config(f, num_hidden_layers=10**9),
    "layer_types must have": lambda f: edit_config(f, num_hidden_layers=4),
    r"gate_proj.weight has shape \[96, 64\]": lambda f: edit_config(f, intermediate_size=2**22),
    f"lacks the tensor {NORM}": lambda f: edit_tensors(f, {NORM: None}),
    "no use for 1 tensor.*model.extra": lambda f: edit_tensors(f, {"model.extra": torch.ones(2)}),
    "already quantized .I8": lambda f: edit_tensors(f, {NORM: torch.ones(64, dtype=torch.int8)}),
    "cut short": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-100]),
    "Git LFS pointer": lambda f: (f / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\nsize 9"),
    "only GGUF": lambda f: (f / WEIGHTS).rename(f / "model.gguf"),
    "only pickled": lambda f: (f / WEIGHTS).rename(f / "pytorch_model.bin"),
    "points outside": lambda f: write_index(f, f"../{WEIGHTS}"),
    "lacks the shard gone": lambda f: write_index(f, "gone.safetensors"),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "has no config.json": lambda f: (f / "config.json").unlink(),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_by_name(folder, message):
    FAULTS[message](folder)
    with pytest.raises(DeltaportError, match=message) as raised:
        define(Checkpoint.open(folder))
    assert "\n" not in str(raised.value)


def test_nan_weights_are_refused_when_read(folder):
    edit_tensors(folder, {NORM: torch.full((64,), torch.nan)})
    with pytest.raises(DeltaportError, match=f"{NORM}.*NaN"):
        define(Checkpoint.open(folder)).load("head")


def test_a_folder_may_be_named_in_many_ways(folder, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(folder.parent))
    for name in (f"{folder}/", folder / "config.json", f"~/{folder.name}"):
        assert Checkpoint.open(name).folder == folder.resolve()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor_is_read(folder, encoding):
    expected = Checkpoint.open(folder).config
    (folder / "config.json").write_text(json.dumps(expected, indent=4), encoding, newline="\r\n")
    assert Checkpoint.open(folder).config == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_checkpoints_match_transformers(tmp_path, make_bundle, dtype):
    checkpoint, tokens = save_random(qwen(), tmp_path, dtype=dtype), random_tokens(20)
    found = logits_in_calls(open_program(make_bundle(checkpoint, "none", only="cpu"), "cpu"), tokens, [20])
    assert mean_kl(reference(checkpoint)(tokens), found) < 1e-4


# Which files


def test_a_named_file_is_never_passed_over_for_another(folder):
    for name in ("finetuned.safetensors", "old-config.json", INDEX):
        shutil.copy(folder / WEIGHTS, folder / name)
        with pytest.raises(DeltaportError, match=f"and not {name}"):
            Checkpoint.open(folder / name)
    for name in (WEIGHTS, "old-config.json", INDEX):
        (folder / name).unlink()
    assert [file.name for file in Checkpoint.open(folder / "finetuned.safetensors").files] == ["finetuned.safetensors"]


@pytest.mark.parametrize("chosen", [None, "old.safetensors", INDEX])
def test_of_several_sets_of_weights_transformers_own_is_built(folder, chosen):
    old = {name: tensor * 0.5 for name, tensor in read_tensors(folder).items()}
    save_file(old, folder / "old.safetensors", {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(old, "old.safetensors")}))
    edit_config(folder, transformers_weights=chosen)
    assert_like_transformers(folder)


# Which head


@pytest.mark.parametrize(("stored", "tied"), [("copy", True), ("trained", False), ("head alone", True)])
def test_a_config_that_says_tied_has_the_head_that_transformers_uses(folder, stored, tied):
    table = read_tensors(folder)[EMBEDDING]
    head = table.clone()
    if stored == "trained":
        head[[200, 201]] = head[[201, 200]]
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, {HEAD: head, EMBEDDING: None if stored == "head alone" else table})
    assert define(Checkpoint.open(folder)).tied == tied
    assert_like_transformers(folder)


def test_a_trained_head_reaches_the_bundle(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "tuned", copy_function=shutil.copyfile)
    index, name = json.loads((folder / INDEX).read_bytes()), "model.language_model.embed_tokens.weight"
    digits = [json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"][digit] for digit in "47"]
    head = load_file(folder / index["weight_map"][name])[name].clone()
    head[digits] = head[digits[::-1]]
    save_file({HEAD: head}, folder / "head.safetensors", {"format": "pt"})
    index["weight_map"][HEAD] = "head.safetensors"
    (folder / INDEX).write_text(json.dumps(index))

    bundle, tokens = build(folder, tmp_path / "bundle", quant="none", draft=False, check=False), digits * 4
    found = logits_in_calls(open_program(bundle.folder, "cpu"), tokens, [8])
    assert found[:, digits] == pytest.approx(reference(folder)(tokens)[:, digits], abs=1e-3)


# Names


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", "base_model.model."),
        ("^", "module._orig_mod."),
        ("^", "_orig_mod.module.base_model.model."),
        ("^", "_forward_module.model."),
        (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
        (r"^model\.", ""),
        (r"^model\.", "model.language_model.language_model.language_model."),
        (r"^model\.", "language_model."),
    ],
)
def test_a_trainers_wrappers_are_taken_off(folder, random_checkpoint, old, new):
    save_file({re.sub(old, new, name): tensor for name, tensor in read_tensors(folder).items()}, folder / WEIGHTS)
    assert_like_transformers(folder, random_checkpoint)


def test_a_value_head_is_left_out(folder):
    edit_tensors(folder, {"v_head.summary.weight": torch.ones(1, 64)})
    assert_like_transformers(folder)


def test_nemotrons_other_embedding_name_and_draft_layer_are_accepted(tmp_path, tmp_path_factory):
    folder = shutil.copytree(original := checkpoint_of("nemotron-h", tmp_path_factory), tmp_path / "copy")
    tensors = {name.replace(".embeddings.", ".embedding."): tensor for name, tensor in read_tensors(folder).items()}
    assert "backbone.embedding.weight" in tensors
    save_file(tensors | {"mtp.layers.0.enorm.weight": torch.ones(64)}, folder / WEIGHTS)
    edit_config(folder, num_nextn_predict_layers=1, attention_head_dim=32)
    assert_like_transformers(folder, original)


# Tensors that follow from the config


def test_stored_rotary_frequencies_are_skipped_if_they_are_the_configs(tmp_path):
    folder = save_random(llama(), tmp_path)
    unscaled = (5e4 ** -(torch.arange(0, 16, 2) / 16)).half()
    edit_tensors(folder, {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": unscaled.clone() for n in range(2)})
    assert_like_transformers(folder)


def test_minimax_forgets_at_its_stored_rates(tmp_path, tmp_path_factory):
    folder = shutil.copytree(checkpoint_of("minimax", tmp_path_factory), tmp_path / "copy")
    tensors, rates = read_tensors(folder), "model.layers.0.self_attn.slope_rate"
    edit_tensors(folder, {rates: 2 * tensors[rates]})
    with pytest.raises(DeltaportError, match="query_decay differs"):
        torch_logits(folder, [1])
    edit_tensors(folder, {n: t**2 for n, t in tensors.items() if ".0.self_attn" in n and n.endswith("_decay")})
    assert_like_transformers(folder)
