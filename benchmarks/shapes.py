"""Writes a checkpoint with a model's real shapes and random bfloat16 weights, in the hub's layout.

    python benchmarks/shapes.py CONFIG FOLDER [--layers N]

It measures what a model costs to build and to run, without downloading it. Each tensor repeats a million random
numbers, so writing takes little memory and runs at the speed of the disk.
"""

import argparse
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHARD_BYTES = 2**30
PERIOD = 1_000_003
"""A prime, so that no two rows of a matrix are the same."""
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    **{"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}


def write_checkpoint(config_file: Path, folder: Path, layers: int | None = None) -> None:
    config = json.loads(config_file.read_bytes())
    text = config.get("text_config", config)
    if layers:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(text["vocab_size"], folder, {config[key]: word for key, word in VISION.items() if key in config})
    if "vision_config" in config:
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))

    shards = group_into_shards(tensor_shapes(folder, text))
    files = [folder / f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_shard, files, shards))
    weight_map = {name: file.name for file, shard in zip(files, shards, strict=True) for name in shard}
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


def write_shard(path: Path, shapes: dict[str, torch.Size]) -> None:
    """A safetensors file is the length of its header, the header, and the tensors' bytes."""
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * shape.numel()
        entries[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            values = random_values(name, shape).view(torch.int16).numpy()
            for start in range(0, shape.numel(), PERIOD):
                file.write(values[: shape.numel() - start])


def random_values(name: str, shape: torch.Size) -> torch.Tensor:
    """One period of a tensor. Matrices keep the size of their input, so activations stay finite through any depth."""
    mean, spread = (
        (0.0, (shape[1:].numel() if len(shape) > 3 else shape[-1]) ** -0.5)
        if len(shape) > 1
        else (0.5 * ("norm" in name), 0.1)
    )
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.empty(min(shape.numel(), PERIOD)).normal_(mean, spread, generator=generator).bfloat16()


def write_tokenizer(size: int, folder: Path, placed: dict[int, str] | None = None) -> None:
    """A tokenizer of bytes, filled up with unused words so that the whole output table takes part.

    `placed` has further special tokens, by their ids.
    """
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{index}" for index in range(256, size - len(specials))]
    words = [(placed or {}).get(index, word) for index, word in enumerate(words)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*specials, *(placed or {}).values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config_file", metavar="CONFIG", type=Path, help="the model's config.json")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new folder")
    parser.add_argument("--layers", metavar="N", type=int, help="keep only the first N layers")
    write_checkpoint(**vars(parser.parse_args()))
