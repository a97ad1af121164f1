import json
import shutil

import huggingface_hub.errors
import pytest
import torch
from safetensors.torch import load_file, save_file

from export.checkpoint import INDEX, Checkpoint
from export.families import define, family_of
from export.hub import find_checkpoint
from runtime import DeltaportError
from tests.checkpoints import mean_kl, qwen, reference, save_random
from tests.programs import logits_in_calls, open_program, random_tokens

WEIGHTS, NORM = "model.safetensors", "model.norm.weight"


@pytest.fixture
def folder(random_checkpoint, tmp_path):
    return shutil.copytree(random_checkpoint, tmp_path / "модель 模型")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | changes))


def edit_tensors(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)


def write_index(folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: shard}}))


FAULTS = {
    "model_type 'gpt2' is not supported": lambda f: edit_config(f, model_type="gpt2"),
    "sliding_window: unknown option": lambda f: edit_config(f, sliding_window=128),
    "hidden_act": lambda f: edit_config(f, hidden_act="gelu"),
    "rope_type": lambda f: edit_config(f, rope_parameters={"rope_type": "yarn"}),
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


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "is gated"), ("RepositoryNotFoundError", "spelling"), ("LocalEntryNotFoundError", "network")],
)
def test_a_refusal_of_the_hub_is_one_line(monkeypatch, error, message):
    def refuse(*arguments, **options):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(DeltaportError, match=f"owner/model.*{message}"):
        find_checkpoint("owner/model")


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
    found = logits_in_calls(open_program(make_bundle(checkpoint, "none"), "cpu"), tokens, [20])
    assert mean_kl(reference(checkpoint)(tokens), found) < 1e-4


@pytest.mark.parametrize("size", ["0.8B", "2B", "4B", "9B", "27B"])
def test_real_configs_are_understood(data, size):
    fields = json.loads((data / "configs" / f"Qwen3.5-{size}.json").read_bytes())
    config = family_of(fields).parse(fields)
    assert config.tie_word_embeddings == (size in ("0.8B", "2B", "4B"))
    assert len(config.frequencies) == 32
