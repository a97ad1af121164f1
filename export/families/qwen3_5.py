"""Qwen3.5, 3.6 and 3.8, from the multimodal or the text-only layout."""

from typing import Any, ClassVar, Literal

from pydantic import PositiveInt, model_validator
from torch import nn

from export.config import LayerTypes, Size, StandardAttentionConfig
from export.definition import Definition, Weights
from export.families.qwen3_5_vision import FIRST_TENSOR, Qwen35Tower
from export.families.shared import Projections, head_options, mlp
from export.layers import Attention, Block, Branch, Draft, GatedDeltaNet, Head, Residual, RMSNorm, ShortConv, linear
from export.tower import Tower


class Qwen35Config(StandardAttentionConfig):
    partial_rotary = True
    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 10_000.0, "partial_rotary_factor": 0.25}

    head_dim: Size = 256
    max_position_embeddings: PositiveInt = 32768
    intermediate_size: Size
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    layer_types: LayerTypes | None = None
    full_attention_interval: Size = 4
    attention_bias: Literal[False] = False
    attn_output_gate: Literal[True] = True
    hidden_act: Literal["silu"] = "silu"
    output_gate_type: Literal["swish", "silu"] = "swish"
    mlp_only_layers: tuple[()] = ()
    mtp_use_dedicated_embeddings: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _take_text_model(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The wrapper describes the vision tower, but either level may say that the tables are tied."""
        if not isinstance(text := fields.get("text_config"), dict):
            return fields
        return text | ({"tie_word_embeddings": True} if fields.get("tie_word_embeddings") else {})

    def attends(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "full_attention"
        return (index + 1) % self.full_attention_interval == 0


class Qwen35(Definition[Qwen35Config]):
    config_type: type[Qwen35Config] = Qwen35Config
    ignored = (*Definition.ignored, ".visual.")

    @property
    def root(self) -> str:
        wrapped = "model.language_model.layers.0.input_layernorm.weight" in self.checkpoint.entries
        return "model.language_model" if wrapped else "model"

    @property
    def embedding_name(self) -> str:
        return f"{self.root}.embed_tokens.weight"

    def layer(self, index: int, weights: Weights) -> nn.Module:
        return self.block(weights.at(f"{self.root}.layers.{index}"), self.config.attends(index))

    def head(self, weights: Weights) -> Head:
        draft_norm = self.norm(weights, "mtp.norm") if "mtp.fc.weight" in weights else None
        return Head(self.norm(weights, f"{self.root}.norm"), draft_norm=draft_norm)

    def draft(self, weights: Weights) -> nn.Module | None:
        w = weights.at("mtp")
        if "fc.weight" not in w:
            return None
        norms = self.norm(w, "pre_fc_norm_embedding"), self.norm(w, "pre_fc_norm_hidden")
        return Draft(*norms, w.linear("fc", self.hidden, 2 * self.hidden), self.block(w.at("layers.0"), attends=True))

    def find_tower(self) -> Tower | None:
        roots = [name.removesuffix(FIRST_TENSOR) for name in self.checkpoint.entries if name.endswith(FIRST_TENSOR)]
        return Qwen35Tower(self.checkpoint, roots[0], self.config) if roots else None

    def norm(self, w: Weights, name: str, size: int | None = None) -> RMSNorm:
        return w.norm(name, size or self.hidden, self.config.rms_norm_eps, offset=1)

    def block(self, w: Weights, attends: bool) -> Block:
        mixer = self.attention(w.at("self_attn")) if attends else self.deltanet(w.at("linear_attn"))
        return Block(
            mixer=Residual(self.norm(w, "input_layernorm"), mixer),
            mlp=Residual(self.norm(w, "post_attention_layernorm"), self.feed_forward(w.at("mlp"))),
        )

    def feed_forward(self, w: Weights) -> Branch:
        return mlp(w, self.hidden, self.config.intermediate_size)

    def attention(self, w: Weights) -> Attention:
        c = self.config
        queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
        # Within each head, the rows of the query come first and those of its gate second.
        q, gate = w("q_proj.weight", 2 * queries, self.hidden).view(-1, 2, c.head_size, self.hidden).unbind(1)
        return Attention(
            linear(q.flatten(0, 1)),
            w.linear("k_proj", keys, self.hidden),
            w.linear("v_proj", keys, self.hidden),
            w.linear("o_proj", self.hidden, queries),
            **head_options(c),
            norms=(self.norm(w, "q_norm", c.head_size), self.norm(w, "k_norm", c.head_size)),
            gate=linear(gate.flatten(0, 1)),
        )

    def deltanet(self, w: Weights) -> GatedDeltaNet:
        c = self.config
        heads, values = c.linear_num_value_heads, c.linear_num_value_heads * c.linear_value_head_dim
        channels = 2 * c.linear_num_key_heads * c.linear_key_head_dim + values
        return GatedDeltaNet(
            *self.deltanet_inputs(w, channels, values, heads),
            w.linear("out_proj", self.hidden, values),
            conv=ShortConv(w("conv1d.weight", channels, 1, c.linear_conv_kernel_dim)),
            a_log=w("A_log", heads),
            dt_bias=w("dt_bias", heads),
            norm=w.norm("norm", c.linear_value_head_dim, c.rms_norm_eps),  # the one norm without the offset
            key_heads=c.linear_num_key_heads,
        )

    def deltanet_inputs(self, w: Weights, channels: int, values: int, heads: int) -> Projections:
        rows = {"qkv": channels, "z": values, "a": heads, "b": heads}
        qkv, z, a, b = (w.linear(f"in_proj_{name}", count, self.hidden) for name, count in rows.items())
        return qkv, z, a, b
