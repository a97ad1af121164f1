"""Writes a checkpoint with a model's real shapes and random bfloat16 weights, in the hub's layout.

    python benchmarks/shapes.py CONFIG FOLDER [--layers N]

It measures what a model costs to build and to run, without downloading it. Memory follows the largest tensor.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHARD_BYTES = 2**30
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(config_file: Path, folder: Path, layers: int | None = None) -> None:
    config = json.loads(config_file.read_bytes())
    text = config.get("text_config", config)
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(text["vocab_size"], folder)

    generator = torch.Generator().manual_seed(0)
    shards, weight_map = group_into_shards(tensor_shapes(folder, text)), {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: random_tensor(name, shape, generator) for name, shape in shard.items()}
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        del tensors
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def tensor_shapes(folder: Path, text: dict[str, Any]) -> dict[str, torch.Size]:
    config = transformers.AutoConfig.from_pretrained(folder)
    wrapped = hasattr(config, "vision_config")
    with torch.device("meta"):
        model = (
            transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
        ).from_config(config)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    kinds = text.get("layer_types", [])
    if (
        text.get("mtp_num_hidden_layers") and "full_attention" in kinds
    ):  # transformers has no module for the draft layer
        hidden, pattern = text["hidden_size"], f".layers.{kinds.index('full_attention')}."
        shapes |= {
            f"mtp.layers.0.{name.partition(pattern)[2]}": shape for name, shape in shapes.items() if pattern in name
        }
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes |= {f"mtp.{name}.weight": torch.Size([hidden]) for name in norms}
        shapes["mtp.fc.weight"] = torch.Size([hidden, 2 * hidden])
    return shapes


def group_into_shards(shapes: dict[str, torch.Size]) -> list[dict[str, torch.Size]]:
    shards: list[dict[str, torch.Size]] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and 2 * sum(each.numel() for each in [shape, *shards[-1].values()]) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    return shards


def random_tensor(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Matrices keep the size of their input, so that activations stay finite through any depth."""
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    mean, spread = (0.0, shape[-1] ** -0.5) if len(shape) > 1 else (0.5 * ("norm" in name), 0.1)
    for piece in tensor.view(-1).split(2**20):
        piece.copy_(torch.empty(len(piece)).normal_(mean, spread, generator=generator))
    return tensor


def write_tokenizer(size: int, folder: Path) -> None:
    """A tokenizer of bytes, filled up with unused words so that the whole output table takes part."""
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{index}" for index in range(256, size - len(specials))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config_file", metavar="CONFIG", type=Path, help="the model's config.json")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new folder")
    parser.add_argument("--layers", metavar="N", type=int, help="keep only the first N layers")
    write_checkpoint(**vars(parser.parse_args()))
