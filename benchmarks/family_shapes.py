"""Writes a few layers of each family at a real model's widths, with random weights, for benchmarks/families.py.

The vocabulary is cut too, or the two tables would outweigh the layers.
"""

import argparse
import json
import logging
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from time import perf_counter

import torch
import transformers
from families import PROMPT, REPLY
from shapes import write_tokenizer

VOCABULARY = 8192
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def widths(hidden: int, inner: int, heads: int, kv_heads: int, **others: object) -> dict:
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"hidden_size": hidden, "intermediate_size": inner} | attention | others


FALCON = {"head_dim": 64, "mamba_d_ssm": 1536, "mamba_n_heads": 24, "mamba_d_state": 128}
NEMOTRON = {"mamba_num_heads": 96, "mamba_head_dim": 80, "hybrid_override_pattern": "M-*-"}
BITNET = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
KIMI = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
MODELS = {
    # What is not given is transformers' default, which for these types is the width of the model named.
    "Falcon-H1-0.5B, 8 layers": ("falcon_h1", widths(1024, 2048, 8, 2, num_hidden_layers=8, **FALCON)),
    "Nemotron-3-Nano-4B, 4 layers": ("nemotron_h", widths(3136, 12544, 40, 8, **NEMOTRON)),
    "Qwen2.5-0.5B, 8 layers": ("qwen2", widths(896, 4864, 14, 2, num_hidden_layers=8)),
    "Qwen3-0.6B, 8 layers": ("qwen3", widths(1024, 3072, 16, 8, num_hidden_layers=8)),
    "BitNet-b1.58-2B, 4 layers": ("bitnet", {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "Qwen3.5-35B-A3B, 2 layers": ("qwen3_5_moe_text", HYBRID),
    "Qwen3.5-35B-A3B, 2 layers, 32 experts": ("qwen3_5_moe_text", HYBRID | {"num_experts": 32}),
    "Qwen3-Next-80B-A3B, 2 layers, 32 experts": ("qwen3_next", HYBRID | {"num_experts": 32}),
    "Kimi-Linear-48B-A3B, 2 layers, 32 experts": (
        "kimi_linear",
        {"num_hidden_layers": 2, "num_local_experts": 32, "linear_attn_config": KIMI},
    ),
    "MiniMax-Text-01, 2 layers, 2 experts": (
        "minimax",
        widths(
            6144, 9216, 64, 8, head_dim=128, num_local_experts=3, num_hidden_layers=1, layer_types=["linear_attention"]
        ),
    ),
}

# llama.cpp's converter reads the hub's names, where transformers saves others. None takes a key out.
FOR_LLAMA_CPP = {
    "bitnet": {"quantization_config": None},
    "nemotron_h": NEMOTRON
    | {"num_hidden_layers": 4}
    | dict.fromkeys(("layers_block_type", "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")),
    "kimi_linear": {"num_shared_experts": 1, "first_k_dense_replace": 1, "moe_router_activation_func": "sigmoid"},
}
RENAMED = {
    r"block_sparse_moe\.(\w+_proj)": r"mlp.\1",
    # Its BitNet is an earlier model, with the same shapes.
    "attn_sub_norm": "inner_attn_ln",
    "ffn_sub_norm": "ffn_layernorm",
}
DERIVED = ("slope_rate", "query_decay", "key_decay", "diagonal_decay")
"""MiniMax computes these from its config, so they cannot be random."""


@torch.no_grad()
def write_checkpoint(kind: str, fields: dict, folder: Path) -> None:
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **fields, **tokens)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(4_000_037, generator=torch.Generator().manual_seed(0))  # repeating it saves most of the time
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.endswith(DERIVED)}
    for name, tensor in tensors.items():
        mean, spread = (0.0, tensor.shape[-1] ** -0.5) if tensor.ndim > 1 else (0.5 * ("norm" in name), 0.01)
        values = (noise[: tensor.numel()] * spread + mean).to(tensor.dtype)
        for piece in tensor.view(-1).split(len(noise)):
            piece.copy_(values[: len(piece)])
    model.save_pretrained(folder, state_dict=tensors, max_shard_size="1GB")
    write_tokenizer(VOCABULARY, folder)
    if kind == "bitnet":
        saved = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": BITNET}))


def write_gguf(checkpoint: Path, file: Path, llama_cpp: Path) -> None:
    """Converts with llama.cpp's own classes, but without the tokenizer, which it would not recognize."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import conversion
    import gguf

    config = json.loads((checkpoint / "config.json").read_bytes())
    config = {
        key: value for key, value in (config | FOR_LLAMA_CPP.get(config["model_type"], {})).items() if value is not None
    }
    base = conversion.get_model_class(config["architectures"][0])

    class Converter(base):
        model_arch, no_mtp = base.model_arch, True

        def set_vocab(self) -> None:
            self.gguf_writer.add_tokenizer_model("none")
            self.gguf_writer.add_vocab_size(VOCABULARY)

        def modify_tensors(self, tensor: torch.Tensor, name: str, layer: int | None) -> Iterable:
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            return super().modify_tensors(tensor, name, layer)

    wide = file.with_suffix(".bf16")
    Converter(checkpoint, gguf.LlamaFileType.MOSTLY_BF16, wide, hparams=config).write()
    kind = "TQ2_0" if config["model_type"] == "bitnet" else "Q4_0"
    subprocess.run([llama_cpp / "build/bin/llama-quantize", wide, file, kind], check=True, capture_output=True)
    wide.unlink()


@torch.no_grad()
def time_transformers(checkpoint: Path, prompt: int, reply: int) -> list[float]:
    """Megabytes, and tokens a second for prefill and decode, in bfloat16. The first of two runs warms up."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    tokens, seconds = torch.arange(prompt)[None], []
    for length, new in [(prompt, 1), (prompt, 1), (1, reply)]:
        began = perf_counter()
        model.generate(tokens[:, :length], max_new_tokens=new, do_sample=False)
        seconds.append(perf_counter() - began)
    return [model.get_memory_footprint() / 1e6, prompt / seconds[1], reply / seconds[2]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    logging.disable(logging.WARNING)
    for index, (title, (kind, fields)) in enumerate(MODELS.items()):
        if options.only.lower() in title.lower():
            write_checkpoint(kind, fields, checkpoint := options.folder / str(index) / "checkpoint")
            peer = None
            if kind == "minimax":  # llama.cpp aborts on this model when it is cut short
                peer = time_transformers(checkpoint, PROMPT, REPLY)
            elif options.llama_cpp:
                write_gguf(checkpoint, checkpoint.parent / "model.gguf", options.llama_cpp)
            print(json.dumps([title, str(checkpoint.parent), peer]), flush=True)
            input()  # the caller measures this model and deletes it, before the next takes its room
