"""Nemotron-H and Nemotron Nano: each layer is one of Mamba-2, attention without positions, an MLP, or experts."""

import math
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import nn

from export.config import Limits, Size, StandardConfig, either
from export.definition import Definition, Weights
from export.families.shared import experts, mamba, mlp, qkvo
from export.layers import SQUARED_RELU, Attention, Branch, Head, Mamba2, Mixture, Residual, Router

LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


class NemotronHConfig(StandardConfig):
    hybrid_override_pattern: str = Field(pattern=r"^[M*E-]+$")
    max_position_embeddings: PositiveInt = 4096
    layer_norm_epsilon: PositiveFloat = 1e-5
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    head_size: Size = either("head_dim", "attention_head_dim", default=128)
    attention_bias: Literal[False] = False
    intermediate_size: Size
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    mamba_hidden_act: Literal["silu"] = "silu"
    n_groups: Size = either("mamba_n_groups", "n_groups", default=8)
    ssm_state_size: Size = 128
    conv_kernel: Size = either("mamba_d_conv", "conv_kernel", default=4)
    use_conv_bias: bool = either("mamba_conv_bias", "use_conv_bias", default=True)
    use_bias: bool = False
    time_step_limit: Limits = either("mamba_dt_limit", "time_step_limit", default=(0.0, math.inf))
    n_routed_experts: Size = either("num_local_experts", "n_routed_experts", default=8)
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    routed_scaling_factor: PositiveFloat = 1.0
    norm_topk_prob: Literal[True] = True
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1
    moe_latent_size: None = None

    @model_validator(mode="before")
    @classmethod
    def _take_pattern(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Newer configs list the layers by name. Either way, the layers themselves give the depth."""
        fields = dict(fields)
        if isinstance(kinds := fields.get("layer_types") or fields.get("layers_block_type"), list):
            fields["hybrid_override_pattern"] = "".join(LETTERS.get(str(kind), "?") for kind in kinds)
        return fields | {"num_hidden_layers": len(str(fields.get("hybrid_override_pattern")))}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class NemotronH(Definition[NemotronHConfig]):
    config_type = NemotronHConfig
    ignored = (*Definition.ignored, "mtp.")  # a draft layer only guesses what the model will say

    @property
    def root(self) -> str:
        return "model" if "model.norm_f.weight" in self.checkpoint.entries else "backbone"

    @property
    def embedding_name(self) -> str:
        singular = f"{self.root}.embedding.weight"
        return singular if singular in self.checkpoint.entries else f"{self.root}.embeddings.weight"

    def layer(self, index: int, weights: Weights) -> nn.Module:
        c, w = self.config, weights.at(f"{self.root}.layers.{index}")
        mixer = self.mixer(c.hybrid_override_pattern[index], w.at("mixer"))
        return Residual(w.norm("norm", self.hidden, c.layer_norm_epsilon), mixer)

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm(f"{self.root}.norm_f", self.hidden, self.config.layer_norm_epsilon))

    def mixer(self, letter: str, w: Weights) -> Branch:
        c = self.config
        if letter == "*":
            return Attention(*qkvo(w, c), head_size=c.head_size, frequencies=None)
        if letter == "-":
            return mlp(w, self.hidden, c.intermediate_size, c.mlp_bias, SQUARED_RELU)
        return self.mamba(w) if letter == "M" else self.mixture(w)

    def mamba(self, w: Weights) -> Mamba2:
        c = self.config
        inner = c.mamba_num_heads * c.mamba_head_dim
        rows = 2 * inner + 2 * c.n_groups * c.ssm_state_size + c.mamba_num_heads
        return mamba(
            w,
            w.linear("in_proj", rows, self.hidden, c.use_bias),
            w.linear("out_proj", self.hidden, inner, c.use_bias),
            heads=c.mamba_num_heads,
            taps=c.conv_kernel,
            conv_bias=c.use_conv_bias,
            groups=c.n_groups,
            dt_limits=c.time_step_limit,
            norm=w.norm("norm", inner, c.layer_norm_epsilon),
        )

    def mixture(self, w: Weights) -> Mixture:
        c, count = self.config, self.config.n_routed_experts
        bias = w("gate.e_score_correction_bias", count)
        return Mixture(
            Router(w("gate.weight", count, self.hidden), c.num_experts_per_tok, c.routed_scaling_factor, bias),
            experts(w.at("experts"), count, self.hidden, c.moe_intermediate_size, activation=SQUARED_RELU),
            mlp(w.at("shared_experts"), self.hidden, c.moe_shared_expert_intermediate_size, c.mlp_bias, SQUARED_RELU),
        )
