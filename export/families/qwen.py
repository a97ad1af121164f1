"""Qwen2, Qwen2.5 and dense Qwen3: Llama with biases on the queries, keys and values, or with norms on them."""

from typing import Literal

from pydantic import PositiveInt

from export.config import Size
from export.definition import Weights
from export.families.llama import Llama, LlamaConfig
from export.families.shared import head_options, qkvo
from export.layers import Attention


class Qwen2Config(LlamaConfig):
    unused = LlamaConfig.unused | {"sliding_window"}  # without `use_sliding_window`

    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: Literal[False] = False
    use_mrope: Literal[False] = False


class Qwen3Config(Qwen2Config):
    head_dim: Size = 128


class Qwen2(Llama):
    config_type = Qwen2Config

    def attention(self, w: Weights) -> Attention:
        c = self.config
        return Attention(*qkvo(w, c, bias=True), **head_options(c))


class Qwen3(Llama):
    config_type = Qwen3Config

    def attention(self, w: Weights) -> Attention:
        c = self.config
        norms = w.norm("q_norm", c.head_size, c.rms_norm_eps), w.norm("k_norm", c.head_size, c.rms_norm_eps)
        projections = qkvo(w, c, c.attention_bias, c.attention_bias)
        return Attention(*projections, **head_options(c), norms=norms)
