"""BitNet b1.58, from master weights or from the packed edition.

The reference also rounds the input of each matrix to 8 bits. That step is left out: docs/models.md gives its effect.
"""

from typing import ClassVar, Literal

import torch
from pydantic import PositiveFloat
from torch import nn

from export.config import Size, StandardAttentionConfig
from export.definition import Definition, Weights
from export.families.shared import head_options
from export.layers import MLP, Activation, Attention, Block, Head, Residual, linear, merge, squared_relu
from runtime.bundle import Record


class Quantization(Record):
    quant_method: Literal["bitnet"]
    linear_class: Literal["bitlinear", "autobitlinear"] = "bitlinear"
    quantization_mode: Literal["online", "offline"] = "offline"
    modules_to_not_convert: tuple[Literal["lm_head"], ...] | None = None
    use_rms_norm: Literal[False] = False
    rms_norm_eps: float | None = None


class BitNetConfig(StandardAttentionConfig):
    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 500_000.0, "partial_rotary_factor": 1.0}

    quantization_config: Quantization
    layer_types: tuple[Literal["full_attention"], ...] | None = None
    num_key_value_heads: Size | None = 5
    rms_norm_eps: PositiveFloat = 1e-5
    intermediate_size: Size
    hidden_act: Literal["relu2"] = "relu2"
    attention_bias: Literal[False] = False


class BitNet(Definition[BitNetConfig]):
    config_type = BitNetConfig

    def layer(self, index: int, weights: Weights) -> nn.Module:
        w, eps = weights.at(f"model.layers.{index}"), self.config.rms_norm_eps
        return Block(
            mixer=Residual(w.norm("input_layernorm", self.hidden, eps), self.attention(w.at("self_attn"))),
            mlp=Residual(w.norm("post_attention_layernorm", self.hidden, eps), self.mlp(w.at("mlp"))),
        )

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("model.norm", self.hidden, self.config.rms_norm_eps))

    def attention(self, w: Weights) -> Attention:
        c = self.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        return Attention(
            self.ternary(w.at("q_proj"), queries, self.hidden),
            self.ternary(w.at("k_proj"), keys, self.hidden),
            self.ternary(w.at("v_proj"), keys, self.hidden),
            self.ternary(w.at("o_proj"), self.hidden, queries),
            **head_options(c),
            out_norm=w.norm("attn_sub_norm", queries, c.rms_norm_eps),
        )

    def mlp(self, w: Weights) -> MLP:
        inner = self.config.intermediate_size
        return MLP(
            merge(*(self.ternary(w.at(name), inner, self.hidden) for name in ("gate_proj", "up_proj"))),
            self.ternary(w.at("down_proj"), self.hidden, inner),
            Activation(squared_relu, gated=True),
            w.norm("ffn_sub_norm", inner, self.config.rms_norm_eps),
        )

    def ternary(self, w: Weights, rows: int, columns: int) -> nn.Linear:
        scheme = self.config.quantization_config
        if (scheme.linear_class, scheme.quantization_mode) == ("autobitlinear", "online"):
            master = w("weight", rows, columns)
            scale = master.abs().mean().clamp(min=1e-5)
            return linear((master * scale.reciprocal()).round_().clamp_(-1, 1).mul_(scale), storage="ternary")
        # Each pair of bits in a byte belongs to another quarter of the rows, and holds the weight plus 1.
        packed, scale = w("weight", rows // 4, columns, packed=True).to(torch.uint8), w("weight_scale", 1)
        signs = torch.cat([packed >> shift & 3 for shift in (0, 2, 4, 6)]).float().sub_(1)
        return linear(signs.mul_(1 / scale if scheme.linear_class == "bitlinear" else scale), storage="ternary")
