"""Writes a Q4_0 file for llama.cpp, with a dense Qwen3.5 model's shapes and random blocks.

    python benchmarks/baselines/llama_cpp_model.py CONFIG FILE [--layers N]

Its tensors have the names, shapes and types that `convert_hf_to_gguf.py --no-mtp` and `llama-quantize Q4_0` give them,
in the llama.cpp of llama-cpp-python 0.3.38. It has no tokenizer, which llama-bench does not need.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

F32, Q4_0, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_0", "Q6_K"))
BLOCK_LAYOUTS = {Q4_0: (slice(0, 2), 4.6), Q6_K: (slice(-2, None), 1370.0)}
"""Where a block has its float16 scale, and the spread of its values when that is 1 and the other bytes are random."""
PERIOD = 65_537


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType = F32
    mean: float = 1.0
    """Of a float32 tensor. Quantized matrices have none, and keep the size of their input."""

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))

    def random(self, generator: np.random.Generator) -> np.ndarray:
        if self.kind == F32:
            return generator.normal(self.mean, 0.1, self.shape).astype(np.float32)
        (_, block_bytes), (scale, spread) = gguf.GGML_QUANT_SIZES[self.kind], BLOCK_LAYOUTS[self.kind]
        blocks = generator.integers(0, 256, (PERIOD, block_bytes), np.uint8)
        scales = generator.choice([-1, 1], (PERIOD, 1)) * self.shape[-1] ** -0.5 / spread
        blocks[:, scale] = scales.astype(np.float16).view(np.uint8)
        return np.resize(blocks, self.nbytes)


def layer_tensors(text: dict[str, Any], kind: str) -> dict[str, Tensor]:
    hidden, inner = text["hidden_size"], text["intermediate_size"]
    shared = {
        "attn_norm.weight": Tensor((hidden,)),
        "post_attention_norm.weight": Tensor((hidden,)),
        "ffn_gate.weight": Tensor((inner, hidden), Q4_0),
        "ffn_up.weight": Tensor((inner, hidden), Q4_0),
        "ffn_down.weight": Tensor((hidden, inner), Q4_0),
    }
    if kind == "full_attention":
        head = text["head_dim"]
        queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
        return shared | {
            "attn_q.weight": Tensor((2 * queries, hidden), Q4_0),
            "attn_k.weight": Tensor((keys, hidden), Q4_0),
            "attn_v.weight": Tensor((keys, hidden), Q4_0),
            "attn_q_norm.weight": Tensor((head,)),
            "attn_k_norm.weight": Tensor((head,)),
            "attn_output.weight": Tensor((hidden, queries), Q4_0),
        }
    heads, head = text["linear_num_value_heads"], text["linear_value_head_dim"]
    keys, values = text["linear_num_key_heads"] * text["linear_key_head_dim"], heads * head
    return shared | {
        "attn_qkv_gate.weight": Tensor((2 * keys + 2 * values, hidden), Q4_0),
        "ssm_beta_alpha.weight": Tensor((2 * heads, hidden), Q4_0),
        "ssm_conv1d.weight": Tensor((2 * keys + values, text["linear_conv_kernel_dim"]), mean=0.25),
        "ssm_dt.bias": Tensor((heads,), mean=0.0),
        "ssm_a": Tensor((heads,), mean=-1.0),
        "ssm_norm.weight": Tensor((head,)),
        "ssm_out.weight": Tensor((hidden, values), Q4_0),
    }


def model_tensors(text: dict[str, Any], kinds: list[str], tied: bool) -> dict[str, Tensor]:
    table = (text["vocab_size"], text["hidden_size"])
    tensors = {"token_embd.weight": Tensor(table, Q6_K if tied else Q4_0), "output_norm.weight": Tensor(table[1:])}
    if not tied:
        tensors["output.weight"] = Tensor(table, Q6_K)
    for index, kind in enumerate(kinds):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer_tensors(text, kind).items()}
    return tensors


def describe(writer: gguf.GGUFWriter, text: dict[str, Any], layers: int) -> None:
    rope = text["rope_parameters"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(text["vocab_size"])
    writer.add_block_count(layers)
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    writer.add_full_attention_interval(text["full_attention_interval"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    writer.add_key_length(text["head_dim"])
    writer.add_value_length(text["head_dim"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(text["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_ssm_conv_kernel(text["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(text["linear_key_head_dim"])
    writer.add_ssm_group_count(text["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(text["linear_num_value_heads"])
    writer.add_ssm_inner_size(text["linear_num_value_heads"] * text["linear_value_head_dim"])


def write_model(config_file: Path, file: Path, layers: int | None = None) -> None:
    config = json.loads(config_file.read_bytes())
    text = config.get("text_config", config)
    if text["model_type"] != "qwen3_5_text":
        raise SystemExit(f"{config_file} is not a dense Qwen3.5 model")
    kinds = text["layer_types"][:layers]
    tensors = model_tensors(text, kinds, tied=config.get("tie_word_embeddings", False))

    writer, generator = gguf.GGUFWriter(file, "qwen35"), np.random.default_rng(0)
    describe(writer, text, len(kinds))
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(tensor.random(generator))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config_file", metavar="CONFIG", type=Path, help="the model's config.json")
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--layers", metavar="N", type=int, help="keep only the first N layers")
    write_model(**vars(parser.parse_args()))
