"""Llama 2 and 3, and SmolLM2."""

from typing import Literal

from torch import nn

from export.config import Size, StandardAttentionConfig
from export.definition import Definition, Weights
from export.families.shared import head_options, mlp, qkvo
from export.layers import Attention, Block, Head, Residual


class LlamaConfig(StandardAttentionConfig):
    layer_types: tuple[Literal["full_attention"], ...] | None = None
    intermediate_size: Size
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: bool = False
    rope_interleaved: Literal[False] = False


class Llama(Definition[LlamaConfig]):
    config_type: type[LlamaConfig] = LlamaConfig

    def layer(self, index: int, weights: Weights) -> nn.Module:
        c, w = self.config, weights.at(f"model.layers.{index}")
        feed_forward = mlp(w.at("mlp"), self.hidden, c.intermediate_size, c.mlp_bias)
        return Block(
            mixer=Residual(w.norm("input_layernorm", self.hidden, c.rms_norm_eps), self.attention(w.at("self_attn"))),
            mlp=Residual(w.norm("post_attention_layernorm", self.hidden, c.rms_norm_eps), feed_forward),
        )

    def attention(self, w: Weights) -> Attention:
        c = self.config
        projections = qkvo(w, c, c.attention_bias, c.attention_bias)
        return Attention(*projections, **head_options(c))

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("model.norm", self.hidden, self.config.rms_norm_eps))
