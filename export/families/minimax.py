"""MiniMax-Text-01 and M1: lightning attention and experts, with each residual taken after its norm."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from export.config import LayerTypes, Size, StandardAttentionConfig, either
from export.definition import Definition, Weights
from export.families.shared import MIXTRAL_PROJECTIONS, experts, head_options, qkvo
from export.layers import (
    Attention,
    Block,
    Branch,
    Head,
    LightningAttention,
    Mixture,
    NormedResidual,
    Router,
    linear,
    scaled,
)

BRANCHES = {"full_attention": "full_attn", "linear_attention": "linear_attn", "mlp": "mlp"}


class MiniMaxConfig(StandardAttentionConfig):
    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 1e6, "partial_rotary_factor": 1.0}

    layer_types: LayerTypes
    num_key_value_heads: Size | None = 8
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    attention_bias: Literal[False] = False
    block_size: Size = 256
    hidden_act: Literal["silu"] = "silu"
    intermediate_size: Size
    num_local_experts: Size = either("num_experts", "num_local_experts", default=8)
    num_experts_per_tok: Size = 2
    full_attn_alpha_factor: float = 1.0
    full_attn_beta_factor: float = 1.0
    linear_attn_alpha_factor: float = 1.0
    linear_attn_beta_factor: float = 1.0
    mlp_alpha_factor: float = 1.0
    mlp_beta_factor: float = 1.0
    postnorm: Literal[True] = True
    shared_intermediate_size: Literal[0] = 0
    rotary_dim: Size | None = None
    """How many channels of a head are rotated. The weights were trained so, although transformers rotates all."""

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """MiniMax's own repositories have other model types, and other names for the same options."""
        if fields.get("model_type", "minimax") == "minimax":
            return fields
        if not isinstance(kinds := fields.get("attn_type_list"), list):
            raise ValueError("attn_type_list must list the layers")
        factors = {
            f"{ours}_{factor}_factor": fields.get(f"layernorm_{theirs}_{factor}", 1.0)
            for theirs, ours in BRANCHES.items()
            for factor in ("alpha", "beta")
        }
        layers = ["full_attention" if kind else "linear_attention" for kind in kinds]
        return {"postnorm": False} | fields | factors | {"layer_types": layers}

    @property
    def frequencies(self) -> Tensor:
        return self.rope_parameters.frequencies(min(self.rotary_dim or self.head_size, self.head_size))


class MiniMax(Definition[MiniMaxConfig]):
    config_type = MiniMaxConfig

    def layer(self, index: int, weights: Weights) -> nn.Module:
        c, w = self.config, weights.at(f"model.layers.{index}")
        mixer: Branch
        if c.layer_types[index] == "full_attention":
            mixer, kept = self.attention(w.at("self_attn")), c.full_attn_alpha_factor
        else:
            mixer, kept = self.lightning(w.at("self_attn"), index), c.linear_attn_alpha_factor
        norms = [w.norm(name, self.hidden, c.rms_norm_eps) for name in ("input_layernorm", "post_attention_layernorm")]
        return Block(
            mixer=NormedResidual(norms[0], mixer, kept),
            mlp=NormedResidual(norms[1], self.mixture(w.at("block_sparse_moe")), c.mlp_alpha_factor),
        )

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("model.norm", self.hidden, self.config.rms_norm_eps))

    def attention(self, w: Weights) -> Attention:
        c = self.config
        q, k, v, out = qkvo(w, c)
        out = scaled(out, c.full_attn_beta_factor)
        return Attention(q, k, v, out, **head_options(c))

    def lightning(self, w: Weights, index: int) -> LightningAttention:
        c, heads = self.config, self.config.num_attention_heads
        inner = heads * c.head_size
        by_head = w("qkv_proj.weight", 3 * inner, self.hidden).unflatten(0, (heads, 3, -1))
        return LightningAttention(
            linear(by_head.transpose(0, 1).flatten(0, 2)),
            w.linear("output_gate", inner, self.hidden),
            scaled(w.linear("out_proj", self.hidden, inner), c.linear_attn_beta_factor),
            rates=self.rates(w, index),
            norm=w.norm("norm", inner, eps=1e-6),
        )

    def rates(self, w: Weights, index: int) -> Tensor:
        """How fast each head forgets. transformers saves them, with tables of their powers, and loads them again."""
        heads = self.config.num_attention_heads
        if "slope_rate" in w:
            rates = w("slope_rate", heads, 1, 1)
        else:
            slowing = 1 - index / (self.depth - 1 + 1e-5) + 1e-5  # later layers remember for longer
            rates = (2 ** (-8 / heads * torch.arange(1, heads + 1)) * slowing).to(w.device).view(-1, 1, 1)
        steps = torch.arange(1, self.config.block_size + 1, device=w.device)[:, None]
        w.redundant("query_decay", (-rates * steps).exp(), atol=0.01)
        w.redundant("key_decay", (-rates * (len(steps) - steps)).exp(), atol=0.01)
        w.redundant("diagonal_decay", (-rates * (steps - steps.T)).exp().tril()[None], atol=0.01)
        return rates.flatten()

    def mixture(self, w: Weights) -> Mixture:
        c = self.config
        return Mixture(
            Router(w("gate.weight", c.num_local_experts, self.hidden), c.num_experts_per_tok, c.mlp_beta_factor),
            experts(w.at("experts"), c.num_local_experts, self.hidden, c.intermediate_size, MIXTRAL_PROJECTIONS),
        )
