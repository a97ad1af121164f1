"""Llama 2 and 3, and SmolLM2."""

from typing import Literal

from torch import nn

from export.config import AttentionConfig, Size
from export.definition import Definition, Weights
from export.layers import MLP, Attention, Block, Head, Residual, merge


class LlamaConfig(AttentionConfig):
    unused = AttentionConfig.unused | {"is_llama_config", "pretraining_tp"}

    intermediate_size: Size
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: bool = False
    rope_interleaved: Literal[False] = False


def swiglu(weights: Weights, hidden: int, inner: int, bias: bool = False) -> MLP:
    gate, up = (weights.linear(name, inner, hidden, bias) for name in ("gate_proj", "up_proj"))
    return MLP(merge(gate, up), weights.linear("down_proj", hidden, inner, bias))


class Llama(Definition[LlamaConfig]):
    config_type = LlamaConfig

    def layer(self, index: int, weights: Weights) -> nn.Module:
        c, w = self.config, weights.at(f"model.layers.{index}")
        mlp = swiglu(w.at("mlp"), self.hidden, c.intermediate_size, c.mlp_bias)
        return Block(
            mixer=Residual(w.norm("input_layernorm", self.hidden, c.rms_norm_eps), self.attention(w.at("self_attn"))),
            mlp=Residual(w.norm("post_attention_layernorm", self.hidden, c.rms_norm_eps), mlp),
        )

    def attention(self, w: Weights) -> Attention:
        c = self.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        return Attention(
            w.linear("q_proj", queries, self.hidden, c.attention_bias),
            w.linear("k_proj", keys, self.hidden, c.attention_bias),
            w.linear("v_proj", keys, self.hidden, c.attention_bias),
            w.linear("o_proj", self.hidden, queries, c.attention_bias),
            head_size=c.head_size,
            frequencies=c.frequencies,
        )

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("model.norm", self.hidden, self.config.rms_norm_eps))
