"""Inflates a small trained Qwen3.5 checkpoint to a large one's shapes, without changing what it computes.

    python -m benchmarks.inflate CHECKPOINT CONFIG FOLDER

That gives trained guesses at a real model's cost. The new layers, heads, channels and rows of the table are all zero.
Heads keep their size and their grouping, and become so many that their matrices are as large as those of CONFIG.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.shapes import group_into_shards, tensor_shapes

TAKEN = ("hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "layer_types")
STREAM_NORMS = re.compile(r"(layernorm|model\.norm|mtp\.norm|pre_fc_norm_\w+)\.weight")
STREAM_WRITERS = re.compile(r"(embed_tokens|o_proj|out_proj|down_proj|mtp\.fc)\.weight")


def inflated_config(small: dict[str, Any], large: dict[str, Any]) -> dict[str, Any]:
    def attention_rows(config: dict[str, Any]) -> int:
        return (3 * config["num_attention_heads"] + 2 * config["num_key_value_heads"]) * config["head_dim"]

    def scan_rows(config: dict[str, Any]) -> int:
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return 2 * keys + 3 * config["linear_num_value_heads"] * config["linear_value_head_dim"]

    config = small | {name: large[name] for name in TAKEN}
    for rows, names in (
        (attention_rows, ("num_attention_heads", "num_key_value_heads")),
        (scan_rows, ("linear_num_key_heads", "linear_num_value_heads")),
    ):
        config |= {name: small[name] * round(rows(large) / rows(small)) for name in names}
    return config


def parts(name: str, config: dict[str, Any]) -> tuple[int, list[int]] | None:
    """The axis along which a tensor joins several, and their sizes."""
    if re.search("in_proj_qkv|conv1d", name):
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        return 0, [keys, keys, config["linear_num_value_heads"] * config["linear_value_head_dim"]]
    return (1, [config["hidden_size"]] * 2) if name == "mtp.fc.weight" else None


def inflated(name: str, tensor: torch.Tensor, shape: torch.Size, small: dict, large: dict) -> torch.Tensor:
    """The stream grows by `gain`, so that its mean square stays. Each norm of it takes that back."""
    gain, tensor = (large["hidden_size"] / small["hidden_size"]) ** 0.5, tensor.float()
    if STREAM_NORMS.search(name):  # stored less 1. The last two also make up for the tied table's gain.
        tensor = (1 + tensor) / gain ** (1 + name.endswith(".norm.weight")) - 1
    elif STREAM_WRITERS.search(name):
        tensor = tensor * gain
    result = torch.zeros(shape)
    (axis, old), (_, new) = parts(name, small) or (0, [len(tensor)]), parts(name, large) or (0, [shape[0]])
    for source, target in zip(tensor.split(old, axis), result.split(new, axis), strict=True):
        target[tuple(map(slice, source.shape))] = source
    return result.half() if result.ndim == 2 else result


def inflate(checkpoint: Path, config_file: Path, folder: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    small = config["text_config"]
    large = config["text_config"] = inflated_config(small, json.loads(config_file.read_bytes())["text_config"])
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    folder.chmod(0o755)
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    trained = {name: tensor for file in checkpoint.glob("*.safetensors") for name, tensor in load_file(file).items()}
    shapes = {name: shape for name, shape in tensor_shapes(folder, large).items() if ".visual." not in name}
    weight_map = {}
    for index, shard in enumerate(group_into_shards(shapes)):
        tensors = {
            name: inflated(name, trained[name], shape, small, large) if name in trained else torch.zeros(shape).half()
            for name, shape in shard.items()
        }
        save_file(tensors, folder / (file := f"model-{index}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path, help="with tied tables and a draft layer")
    parser.add_argument("config_file", metavar="CONFIG", type=Path, help="the large model's config.json")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new folder")
    inflate(**vars(parser.parse_args()))
