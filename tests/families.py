"""One small random checkpoint for each family and layout, with no option left at a value that would hide a mistake."""

import json
import re
import runpy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import bitnet as bitlinear

from export.calibration.layerwise import FloatModel, StoredModel
from export.pipeline.source import Source
from quantize.corpus import built_in_held_out
from runtime.bundle import Bundle
from tests import checkpoints
from tests.checkpoints import ATTENTION, COMMON, llama, qwen, save_random

BASE = COMMON | ATTENTION | {"num_hidden_layers": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
QWEN_MOE = HYBRID | {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 32,
}
FALCON = {
    "head_dim": 32,
    "mamba_d_ssm": 96,
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 2.5,
    "lm_head_multiplier": 0.8,
    "attention_in_multiplier": 1.2,
    "attention_out_multiplier": 0.9,
    "key_multiplier": 0.6,
    "mlp_multipliers": [1.3, 0.7],
    "ssm_in_multiplier": 1.25,
    "ssm_out_multiplier": 0.5,
    "ssm_multipliers": [0.7, 1.4, 0.8, 1.3, 0.6],
}
NEMOTRON = {
    "hybrid_override_pattern": "M-*E",
    "head_dim": 32,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "n_routed_experts": 5,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 32,
    "routed_scaling_factor": 0.7,
}
MINIMAX = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 32,
    "block_size": 16,
    "num_local_experts": 4,
    "full_attn_alpha_factor": 1.5,
    "full_attn_beta_factor": 0.8,
    "linear_attn_alpha_factor": 1.3,
    "linear_attn_beta_factor": 0.7,
    "mlp_alpha_factor": 1.7,
    "mlp_beta_factor": 0.6,
}
KIMI = {
    "num_key_value_heads": 4,
    "pad_token_id": None,
    "bos_token_id": None,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 3,
        "head_dim": 16,
        "short_conv_kernel_size": 3,
    },
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.3,
}


# From what transformers saves to what the hub holds


def sway_router(tensors, config):
    for name in [name for name in tensors if name.endswith("e_score_correction_bias")]:
        tensors[name] = 0.1 * torch.randn_like(tensors[name])


def nemotron_hub(tensors, config):
    sway_router(tensors, config)
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": NEMOTRON["hybrid_override_pattern"], "num_hidden_layers": 4}


def kimi_hub(tensors, config):
    """One head also forgets so fast that dividing by its decay would overflow within a chunk."""
    sway_router(tensors, config)
    tensors["model.layers.0.self_attn.dt_bias"][:8] += 10
    tensors["model.layers.0.self_attn.A_log"][0, 0, 0] = 2.7
    for name in [name for name in tensors if name.startswith("model.layers.0.block_sparse_moe.")]:
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)
    for key in ("layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim"):
        del config[key]
    renamed = {
        "max_position_embeddings": "model_max_length",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "num_local_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
    }
    config |= {new: config.pop(old) for old, new in renamed.items() if old in config} | {"first_k_dense_replace": 1}


def qwen_moe_hub(tensors, config):
    """A multimodal wrapper with stacked experts, and a draft layer whose experts are stored one by one."""
    saved = {name.replace("language_model.", ""): tensors.pop(name) for name in list(tensors)}
    tensors |= {n.replace("model.layers.1", "mtp.layers.0"): t.clone() for n, t in saved.items() if "layers.1." in n}
    tensors |= {f"mtp.{n}.weight": torch.randn(64) / 5 for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    tensors["mtp.fc.weight"] = torch.randn(64, 128) / 10
    for prefix in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        gate, up, down = (
            torch.stack([saved.pop(f"{prefix}.{index}.{name}_proj.weight") for index in range(config["num_experts"])])
            for name in ("gate", "up", "down")
        )
        saved |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    tensors |= {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in saved.items()}
    text = dict(config)
    config.clear()
    config |= {"model_type": "qwen3_5_moe", "text_config": text, "tie_word_embeddings": False}


def minimax_hub(tensors, config):
    """The layout of MiniMax's own repositories, which transformers cannot load."""
    for name in [name for name in tensors if name.endswith(("_decay", "slope_rate"))]:
        del tensors[name]
    config["attn_type_list"] = [int(kind == "full_attention") for kind in config.pop("layer_types")]
    for old, new in {"full_attn": "full_attention", "linear_attn": "linear_attention", "mlp": "mlp"}.items():
        config |= {f"layernorm_{new}_{factor}": config.pop(f"{old}_{factor}_factor") for factor in ("alpha", "beta")}
    config |= {"model_type": "minimax_m1", "postnorm": True, "rope_theta": config.pop("rope_parameters")["rope_theta"]}


def bitnet_edition(linear_class, mode):
    def edit(tensors, config):
        scheme = {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}
        config["quantization_config"] = scheme
        for name in [name for name in tensors if name.endswith("_proj.weight") and mode == "offline"]:
            scale = tensors[name].abs().mean().view(1)
            tensors[name] = bitlinear.pack_weights((tensors[name] / scale).round().clamp(-1, 1))
            tensors[f"{name}_scale"] = 1 / scale if linear_class == "bitlinear" else scale

    return edit


@dataclass(frozen=True)
class Family:
    config: transformers.PreTrainedConfig
    edit: Callable[[dict, dict], None] = lambda tensors, config: None

    def save(self, folder: Path) -> Path:
        save_random(self.config, folder)
        weights, file = folder / "model.safetensors", folder / "config.json"
        tensors = checkpoints.read_tensors(folder)
        config = json.loads(file.read_bytes())
        self.edit(tensors, config)
        save_file(tensors, weights, {"format": "pt"})
        file.write_text(json.dumps(config))
        return folder


BITNET = transformers.BitNetConfig(**BASE | {"bos_token_id": None, "tie_word_embeddings": True})
FAMILIES = {
    "qwen3.5": Family(qwen()),
    "llama": Family(llama()),
    "qwen2.5": Family(transformers.Qwen2Config(**BASE, tie_word_embeddings=True)),
    "qwen3": Family(transformers.Qwen3Config(**BASE, head_dim=32)),
    "falcon-h1": Family(
        transformers.FalconH1Config(
            **BASE | FALCON, mamba_rms_norm=True, mamba_norm_before_gate=False, mamba_n_groups=2
        )
    ),
    "nemotron-h": Family(transformers.NemotronHConfig(**COMMON | ATTENTION | NEMOTRON), nemotron_hub),
    "bitnet": Family(BITNET, bitnet_edition("autobitlinear", "offline")),
    "qwen3.5-moe": Family(
        transformers.Qwen3_5MoeTextConfig(**BASE | QWEN_MOE, num_experts=40, moe_intermediate_size=64), qwen_moe_hub
    ),
    "qwen3-next": Family(transformers.Qwen3NextConfig(**BASE | QWEN_MOE, num_experts=5, moe_intermediate_size=32)),
    "minimax": Family(transformers.MiniMaxConfig(**BASE | MINIMAX)),
    "kimi-linear": Family(transformers.KimiLinearConfig(**BASE | KIMI), kimi_hub),
}
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "mamba_proj_bias", "projectors_bias"), True)
VARIANTS = {
    "falcon-h1 without norm": Family(transformers.FalconH1Config(**BASE | FALCON, tie_word_embeddings=True)),
    "falcon-h1 with biases and limits": Family(
        transformers.FalconH1Config(**BASE | FALCON | BIASES, mamba_rms_norm=True, time_step_limit=(0.9, 1.5))
    ),
    "nemotron-h as transformers saves it": Family(FAMILIES["nemotron-h"].config, sway_router),
    "kimi-linear as transformers saves it": Family(FAMILIES["kimi-linear"].config, sway_router),
    "bitnet master weights": Family(BITNET, bitnet_edition("autobitlinear", "online")),
    "bitnet with dividing scales": Family(BITNET, bitnet_edition("bitlinear", "offline")),
}
"""Other layouts and options, which run on the same operators."""


def checkpoint_of(name, tmp_path_factory):
    """Saved once in a session."""
    folder = tmp_path_factory.getbasetemp() / "families" / name
    return folder if folder.exists() else (FAMILIES | VARIANTS)[name].save(folder)


def reference(checkpoint, rounds_activations=False):
    """A function from token ids to transformers' logits. BitNet's 8-bit activations are off unless asked for."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    if config.model_type != "bitnet":
        return checkpoints.reference(checkpoint)
    # `from_pretrained` would need the package accelerate, so this takes its steps by itself.
    scheme = transformers.BitNetQuantConfig(**config.quantization_config)
    model = bitlinear.replace_with_bitnet_linear(transformers.BitNetForCausalLM(config), ["lm_head"], scheme).eval()
    tensors = load_file(checkpoint / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8 and scheme.linear_class == "autobitlinear":
            with torch.compiler.set_stance("force_eager"):
                tensors[name] = bitlinear.unpack_weights(tensor, torch.float32)
    model.load_state_dict(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, assign=True)
    for module in model.modules():
        if isinstance(module, bitlinear.BitLinear) and not rounds_activations:
            module.activation_quant = lambda x: (x, 1.0)

    def logits(tokens):
        rounding = nullcontext() if rounds_activations else mock.patch.object(bitlinear.ActQuant, "apply", torch.clone)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), rounding:
            return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()

    return logits


def held_out_tokens(checkpoint):
    return Source.open(checkpoint).windows(built_in_held_out(), 300, 1)[0].tolist()


@torch.no_grad()
def torch_logits(checkpoint, tokens, bundle=None):
    """From our own layers in PyTorch, with the checkpoint's weights or those of the bundle in the folder `bundle`."""
    common = Source.open(checkpoint).definition, torch.device("cpu")
    model = FloatModel(*common) if bundle is None else StoredModel(*common, Bundle.open(bundle))
    return model.logits(model.last_states([torch.tensor(tokens)], "Running")[0])


def reuse_divergence(model):
    """The KL between the logits of a chat's third turn when it resumes from a snapshot, and when it starts cold."""
    history = []
    for question in "AB":
        history.append({"role": "user", "content": question})
        model.chat(history, 2, temperature=1, seed=0).read()
        history.append({"role": "assistant", "content": "Rewritten."})  # so the live state is of no use
    history.append({"role": "user", "content": "C"})

    def turn():
        (reply := model.chat(history, 1)).read()
        return reply.reused, model.decoder.runner.latest.scores().fetch().copy()

    reused, warm = turn()
    model.decoder.prefixes.clear()
    none, cold = turn()
    assert reused > none == 0
    return checkpoints.mean_kl(cold, warm)


# The byte-level sample

BYTES = Path(__file__).parents[1] / "samples" / "bytes"


def train_bytes(folder, steps):
    """Runs the sample's training script on a very small model."""
    arguments = ["train.py", str(folder), f"--steps={steps}", "--levels=5", "--hidden=32"]
    with mock.patch.object(sys, "argv", arguments), mock.patch.object(sys, "path", [str(BYTES), *sys.path]):
        runpy.run_path(str(BYTES / "train.py"), run_name="__main__")
    return folder


@torch.no_grad()
def own_logits(checkpoint, tokens):
    """From the sample's whole model, which knows nothing of the build."""
    sample = runpy.run_path(str(BYTES / "model.py"))
    model = sample["ByteModel"](sample["ByteConfig"].model_validate_json((checkpoint / "config.json").read_bytes()))
    model.load_state_dict(load_file(checkpoint / "model.safetensors"))
    return model(torch.tensor(tokens))
