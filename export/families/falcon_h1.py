"""Falcon-H1: attention and Mamba-2 side by side in every layer. Its many multipliers are folded into the weights."""

import math
from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import nn

from export.config import Limits, Size, StandardAttentionConfig
from export.definition import Definition, Weights
from export.families.shared import head_options, mamba, qkvo
from export.layers import MLP, Attention, Block, Head, Mamba2, Parallel, Residual, RMSNorm, merge, scaled


class FalconH1Config(StandardAttentionConfig):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: PositiveInt = 8192
    rms_norm_eps: PositiveFloat = 1e-5
    intermediate_size: Size
    hidden_act: Literal["silu"] = "silu"
    attn_layer_indices: None = None
    mlp_bias: bool = False
    projectors_bias: bool = False
    mamba_d_ssm: Size | None = 1024
    mamba_expand: Size = 2
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    mamba_rms_norm: bool = False
    mamba_norm_before_gate: bool = True
    mamba_use_mlp: Literal[True] = True
    time_step_limit: Limits = (0.0, math.inf)
    embedding_multiplier: float = 1.0
    lm_head_multiplier: float = 1.0
    attention_in_multiplier: float = 1.0
    attention_out_multiplier: float = 1.0
    key_multiplier: float = 1.0
    mlp_multipliers: tuple[float, float] = (1.0, 1.0)
    ssm_in_multiplier: float = 1.0
    ssm_out_multiplier: float = 1.0
    ssm_multipliers: tuple[float, float, float, float, float] = (1.0, 1.0, 1.0, 1.0, 1.0)

    @model_validator(mode="before")
    @classmethod
    def _default_multipliers(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if value is not None or not key.endswith("_multipliers")}


class FalconH1(Definition[FalconH1Config]):
    config_type = FalconH1Config

    def layer(self, index: int, weights: Weights) -> nn.Module:
        w, eps = weights.at(f"model.layers.{index}"), self.config.rms_norm_eps
        mixers = Parallel(mamba=self.mamba(w.at("mamba")), attention=self.attention(w.at("self_attn")))
        return Block(
            mixer=Residual(w.norm("input_layernorm", self.hidden, eps), mixers),
            mlp=Residual(w.norm("pre_ff_layernorm", self.hidden, eps), self.mlp(w.at("feed_forward"))),
        )

    def head(self, weights: Weights) -> Head:
        c = self.config
        weight = weights("model.final_layernorm.weight", self.hidden) * c.lm_head_multiplier
        return Head(RMSNorm(weight, c.rms_norm_eps), c.embedding_multiplier)

    def attention(self, w: Weights) -> Attention:
        c = self.config
        q, k, v, out = qkvo(w, c, c.attention_bias, c.attention_bias)
        q, k, v = (scaled(each, inputs=c.attention_in_multiplier) for each in (q, k, v))
        k, out = scaled(k, c.key_multiplier), scaled(out, c.attention_out_multiplier)
        return Attention(q, k, v, out, **head_options(c))

    def mamba(self, w: Weights) -> Mamba2:
        c = self.config
        inner, keys = c.mamba_d_ssm or c.mamba_expand * self.hidden, c.mamba_n_groups * c.mamba_d_state
        sizes = [inner, inner, keys, keys, c.mamba_n_heads]
        by_row = torch.tensor(c.ssm_multipliers).repeat_interleave(torch.tensor(sizes)).to(w.device)
        return mamba(
            w,
            scaled(w.linear("in_proj", sum(sizes), self.hidden, c.mamba_proj_bias), by_row, c.ssm_in_multiplier),
            scaled(w.linear("out_proj", self.hidden, inner, c.projectors_bias), c.ssm_out_multiplier),
            heads=c.mamba_n_heads,
            taps=c.mamba_d_conv,
            conv_bias=c.mamba_conv_bias,
            groups=c.mamba_n_groups,
            dt_limits=c.time_step_limit,
            norm=w.norm("norm", inner, c.rms_norm_eps) if c.mamba_rms_norm else None,
            norm_before_gate=c.mamba_norm_before_gate,
        )

    def mlp(self, w: Weights) -> MLP:
        c = self.config
        gate, up = (w.linear(name, c.intermediate_size, self.hidden, c.mlp_bias) for name in ("gate_proj", "up_proj"))
        down = w.linear("down_proj", self.hidden, c.intermediate_size, c.mlp_bias)
        return MLP(merge(scaled(gate, c.mlp_multipliers[0]), up), scaled(down, c.mlp_multipliers[1]))
