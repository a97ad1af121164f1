"""Kimi Linear: the delta rule with a decay for each key channel, latent attention, and experts."""

from typing import Any, Literal

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import nn

from export.config import LayerTypes, Size, StandardConfig, either
from export.definition import Definition, Weights
from export.families.shared import MIXTRAL_PROJECTIONS, experts, mlp
from export.layers import Block, Branch, Head, KimiDelta, LatentAttention, Mixture, Residual, Router, ShortConv, merge


class KimiLinearConfig(StandardConfig):
    layer_types: LayerTypes
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...]
    max_position_embeddings: PositiveInt = either("model_max_length", "max_position_embeddings", default=2**20)
    rms_norm_eps: PositiveFloat = 1e-5
    hidden_act: Literal["silu"] = "silu"
    linear_head_dim: Size = 128
    linear_num_heads: Size = 32
    linear_conv_kernel_dim: Size = either("linear_short_conv_kernel_size", "linear_conv_kernel_dim", default=4)
    num_attention_heads: Size = 32
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    q_lora_rank: None = None
    attention_bias: Literal[False] = False
    mla_use_nope: Literal[True] = True
    rope_scaling: None = None
    intermediate_size: Size
    moe_intermediate_size: Size
    num_experts: Size = either("num_experts", "num_local_experts")
    num_experts_per_tok: Size = either("num_experts_per_token", "num_experts_per_tok", default=8)
    num_shared_experts: Size = either("num_shared_experts", "n_shared_experts", default=1)
    routed_scaling_factor: PositiveFloat = 2.446
    moe_renormalize: Literal[True] = either("moe_renormalize", "norm_topk_prob", default=True)
    num_expert_group: Literal[1] = either("num_expert_group", "n_group", default=1)
    topk_group: Literal[1] = 1
    moe_router_activation_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    num_nextn_predict_layers: Literal[0] = 0

    @model_validator(mode="before")
    @classmethod
    def _list_layers(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The hub's config nests the delta rule's settings, and numbers the layers from 1."""
        fields = dict(fields)
        try:
            nested, dense = dict(fields.pop("linear_attn_config", {})), fields.pop("first_k_dense_replace", 1)
            kinds = dict.fromkeys(nested.pop("full_attn_layers", ()), "full_attention")
            kinds |= dict.fromkeys(nested.pop("kda_layers", ()), "linear_attention")
            layers = [kinds.get(number + 1) for number in range(len(kinds) or len(fields.get("layer_types", ())))]
            mlps = ["dense" if index < dense else "sparse" for index in range(len(layers))]
        except TypeError:
            raise ValueError("linear_attn_config or first_k_dense_replace has the wrong type") from None
        if "short_conv_kernel_size" in nested:
            fields.pop("linear_conv_kernel_dim", None)
        return {"layer_types": layers, "mlp_layer_types": mlps} | fields | {f"linear_{k}": v for k, v in nested.items()}


class KimiLinear(Definition[KimiLinearConfig]):
    config_type = KimiLinearConfig

    def layer(self, index: int, weights: Weights) -> nn.Module:
        c, w = self.config, weights.at(f"model.layers.{index}")
        mixer = self.attention if c.layer_types[index] == "full_attention" else self.delta
        feed_forward = self.feed_forward(w, c.mlp_layer_types[index] == "dense")
        return Block(
            mixer=Residual(w.norm("input_layernorm", self.hidden, c.rms_norm_eps), mixer(w.at("self_attn"))),
            mlp=Residual(w.norm("post_attention_layernorm", self.hidden, c.rms_norm_eps), feed_forward),
        )

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("model.norm", self.hidden, self.config.rms_norm_eps))

    def delta(self, w: Weights) -> Branch:
        c, heads, size = self.config, self.config.linear_num_heads, self.config.linear_head_dim
        inner = heads * size
        return KimiDelta(
            merge(*(w.linear(f"{name}_proj", inner, self.hidden) for name in "qkv")),
            w.linear("b_proj", heads, self.hidden),
            w.linear("o_proj", self.hidden, inner),
            forget=(w.linear("f_a_proj", size, self.hidden), w.linear("f_b_proj", inner, size)),
            gate=(w.linear("g_a_proj", size, self.hidden), w.linear("g_b_proj", inner, size)),
            conv=ShortConv(torch.cat([w(f"{n}_conv1d.weight", inner, 1, c.linear_conv_kernel_dim) for n in "qkv"])),
            a_log=w("A_log", 1, 1, heads, 1).flatten(),
            dt_bias=w("dt_bias", inner),
            norm=w.norm("o_norm", size, c.rms_norm_eps),
        )

    def attention(self, w: Weights) -> Branch:
        c, heads = self.config, self.config.num_attention_heads
        sizes = [c.qk_nope_head_dim, c.v_head_dim]
        expand = w("kv_b_proj.weight", heads * sum(sizes), c.kv_lora_rank)
        to_keys, to_values = expand.unflatten(0, (heads, -1)).split(sizes, 1)
        return LatentAttention(
            w.linear("q_proj", heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), self.hidden),
            w.linear("kv_a_proj_with_mqa", c.kv_lora_rank + c.qk_rope_head_dim, self.hidden),
            w.linear("o_proj", self.hidden, heads * c.v_head_dim),
            norm=w.norm("kv_a_layernorm", c.kv_lora_rank, eps=1e-6),
            to_keys=to_keys,
            to_values=to_values,
        )

    def feed_forward(self, layer: Weights, dense: bool) -> Branch:
        c = self.config
        # The hub keeps only the experts under this name, but transformers saves a dense MLP there too.
        w = layer.at("mlp" if "mlp.down_proj.weight" in layer else "block_sparse_moe")
        if dense:
            return mlp(w, self.hidden, c.intermediate_size)
        bias = w("gate.e_score_correction_bias", c.num_experts)
        return Mixture(
            Router(w("gate.weight", c.num_experts, self.hidden), c.num_experts_per_tok, c.routed_scaling_factor, bias),
            experts(w.at("experts"), c.num_experts, self.hidden, c.moe_intermediate_size, MIXTRAL_PROJECTIONS),
            shared=mlp(w.at("shared_experts"), self.hidden, c.moe_intermediate_size * c.num_shared_experts),
        )
