"""Small random checkpoints, made and saved by transformers, in which no parameter has a neutral value."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
COMMON = {"vocab_size": 288, "hidden_size": 64, "max_position_embeddings": 65536, "eos_token_id": 256}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}


def qwen(value_heads_per_key=2, **changes):
    fields = {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2 * value_heads_per_key,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    }
    return transformers.Qwen3_5TextConfig(**COMMON | ATTENTION | fields | changes)


def llama(**changes):
    rope = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    fields = {"num_hidden_layers": 2, "rope_parameters": rope | {"original_max_position_embeddings": 64}}
    return transformers.LlamaConfig(**COMMON | ATTENTION | fields | changes)


def save_random(config, folder, seed=0, dtype=torch.float32, words=0):
    """Writes a checkpoint with a ChatML template and a tokenizer of bytes and unused `words`. Returns its folder."""
    torch.manual_seed(seed)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            spread = 0.2 if parameter.ndim == 1 else 0.8 * parameter.shape[-1] ** -0.5
            parameter += spread * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{index}" for index in range(words)]
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *VISION_TOKENS * sees])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    (folder / "chat_template.jinja").write_text(CHATML, newline="\n")
    return folder


def fingerprint(folder):
    """Of a checkpoint's name and files. Windows ends the lines of a config otherwise."""
    digest = hashlib.sha256(folder.name.encode())
    for file in sorted(filter(Path.is_file, folder.iterdir()), key=lambda file: file.name):
        digest.update(file.name.encode())
        digest.update(file.read_text("utf-8").encode() if file.suffix == ".json" else file.read_bytes())
    return digest.hexdigest()[:16]


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | changes))


def read_tensors(folder):
    """Copies, because Windows cannot replace a file that is still mapped."""
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes):
    """A change to None removes the tensor."""
    tensors = read_tensors(folder) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def reference(checkpoint):
    """A function from token ids to transformers' float32 logits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return torch.no_grad()(lambda tokens: model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy())


def mean_kl(expected, found):
    p, q = (torch.from_numpy(np.asarray(logits)).double().log_softmax(-1) for logits in (expected, found))
    return float((p.exp() * (p - q)).sum(-1).mean())
