"""A config means what it means to transformers."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from export.checkpoint import Checkpoint, Entry
from export.config import AttentionConfig
from export.definition import Definition
from export.families import define, family_of
from runtime import DeltaportError
from tests.checkpoints import edit_config, mean_kl
from tests.families import FAMILIES, checkpoint_of, reference, torch_logits
from tests.programs import logits_in_calls, open_program, random_tokens

TOKENS = random_tokens(100)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def edited(tmp_path, tmp_path_factory):
    def edit(family, **changes):
        folder = shutil.copytree(checkpoint_of(family, tmp_path_factory), tmp_path / "copy")
        edit_config(folder, **changes)
        return folder

    return edit


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((name, {"rope_parameters": YARN}) for name in ("qwen2.5", "qwen3", "falcon-h1", "minimax", "qwen3-next")),
        ("bitnet", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3}, "rope_theta": 500}),
        ("llama", {"rope_scaling": YARN | {"type": "yarn", "finetuned": True, "beta_fast": None}}),
        ("llama", {"rope_parameters": {"type": "yarn", "factor": 2.0}, "max_position_embeddings": 128}),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 512}),
        ("llama", {"rope_parameters": YARN | {"factor": None}}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 0.8, "truncate": False, "beta_fast": 8}}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 2}}),
        ("llama", {"rope_parameters": {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}}),
        ("llama", {"rope_parameters": None, "partial_rotary_factor": 0.5}),
        ("qwen3.5", {"model_name": "mine", "unsloth_fixed_mtp": True, "quantization_config": None}),
        ("falcon-h1", {"expansion_factor": 2, "add_bos_token": True, "sliding_window": None, "ssm_multipliers": None}),
        ("nemotron-h", {"attention_head_dim": 128, "mamba_dt_limit": [0.9, 1.5], "any_trainers_note": [1]}),
    ],
)
def test_the_logits_are_those_of_transformers(edited, family, changes):
    folder = edited(family, **changes)
    assert mean_kl(reference(folder)(TOKENS), torch_logits(folder, TOKENS)) < 1e-8


def test_yarn_as_qwens_card_advises_reaches_the_graphs_and_lengthens_the_context(edited, make_bundle):
    rope = YARN | {"original_max_position_embeddings": 262144, "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    folder = edited("qwen3.5", rope_parameters=rope, max_position_embeddings=262144)
    for program in ("cpu", "cpu-fused"):
        found = logits_in_calls(open_program(make_bundle(folder, "none", only="cpu"), program), TOKENS, [99, 1])
        assert mean_kl(reference(folder)(TOKENS), found) < 1e-8
    assert define(Checkpoint.open(folder)).max_context == 4 * 262144


def test_a_config_of_ones_own_refuses_what_its_definition_does_not_know():
    class Own(Definition):
        config_type = AttentionConfig

    fields = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    for changes, cause in (({"logit_cap": 30}, "logit_cap: unknown option"), ({"rope_scaling": YARN}, "rotary_gain")):
        with pytest.raises(DeltaportError, match=cause):
            Own.parse(fields | changes)


NO_BEARING = {
    *("dtype", "model_type", "return_dict", "use_cache", "output_attentions", "output_hidden_states", "pad_token_id"),
    *("bos_token_id", "eos_token_id", "architectures", "transformers_version", "is_encoder_decoder", "id2label"),
    # Training
    *("attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    # How the same result is computed
    *("chunk_size", "mamba_chunk_size", "use_mamba_kernels", "num_logits_to_keep"),
    # These follow from other keys, or from the shapes of tensors.
    *("mamba_d_head", "qk_head_dim", "num_key_value_heads", "layers_block_type", "layer_types"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_model_reads_is_a_field(family, monkeypatch):
    config, read = FAMILIES[family].config, set()
    look_up = type(config).__getattribute__
    monkeypatch.setattr(type(config), "__getattribute__", lambda self, key: read.add(key) or look_up(self, key))
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config).eval()(torch.tensor([[1, 2]]))
    monkeypatch.undo()

    kind = family_of({"model_type": config.model_type}).config_type
    aliases = (getattr(field.validation_alias, "choices", ()) for field in kind.model_fields.values())
    known = {*kind.model_fields, *(name for names in aliases for name in names), *kind.unused, *NO_BEARING}
    keys = {key for key in read & {*vars(config), *config.attribute_map.values()} if not key.startswith("_")}
    assert "hidden_size" in keys
    assert keys - known == set()


# Published files


def meta_checkpoint(config, shapes):
    entries = {name: Entry(Path("absent"), tuple(shape), "BF16", 0) for name, shape in shapes.items()}
    return Checkpoint("published", Path(), config, entries)


def test_every_published_config_is_read_as_transformers_reads_it(data):
    files = [*data.glob("published/*/config.json"), *data.glob("configs/*.json")]
    configs = [fields for file in files if "model_type" in (fields := json.loads(file.read_bytes()))]
    assert len(configs) > 15
    for fields in configs:
        if "quant_algo" in str(fields.get("quantization_config")):
            del fields["quantization_config"]  # as in the float edition
        ours = family_of(fields).parse(fields)
        if fields["model_type"] in transformers.CONFIG_MAPPING:
            theirs = transformers.AutoConfig.for_model(**fields).get_text_config()
            for key in ("num_hidden_layers", "max_position_embeddings", "tie_word_embeddings"):
                assert getattr(ours, key) == getattr(theirs, key)


def test_qwens_published_tensors_are_all_accounted_for(data):
    config, tensors = (
        json.loads((data / "configs" / f"Qwen3.8-27B.{end}").read_bytes()) for end in ("json", "tensors.json")
    )
    definition = define(meta_checkpoint(config, {name: tensor["shape"] for name, tensor in tensors.items()}))
    assert (definition.depth, definition.parts[-1], len(definition.config.frequencies)) == (64, "draft", 32)


def test_minimaxs_published_tensors_are_all_accounted_for(data):
    folder = data / "published" / "MiniMax-M1"
    index = json.loads(lzma.decompress((folder / "model.safetensors.index.json.xz").read_bytes()))
    hidden, inner, heads, keys, rows = 6144, 9216, 64 * 128, 8 * 128, 200064
    shapes = dict.fromkeys(("w1", "w3"), (inner, hidden)) | dict.fromkeys(("o_proj", "out_proj"), (hidden, heads))
    shapes |= dict.fromkeys(("q_proj", "output_gate"), (heads, hidden)) | dict.fromkeys(
        ("k_proj", "v_proj"), (keys, hidden)
    )
    shapes |= dict.fromkeys(("embed_tokens", "lm_head"), (rows, hidden))
    shapes |= {"w2": (hidden, inner), "qkv_proj": (3 * heads, hidden), "gate": (32, hidden)}
    named = {
        name: (heads,) if "attn.norm" in name else shapes.get(name.split(".")[-2], (hidden,))
        for name in index["weight_map"]
    }
    config = define(meta_checkpoint(json.loads((folder / "config.json").read_bytes()), named)).config
    assert (config.layer_types.count("full_attention"), len(config.frequencies)) == (10, 32)
    assert config.mlp_alpha_factor == pytest.approx((2 * 80) ** 0.25)
