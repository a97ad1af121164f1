"""The parts of `config.json` that families share. A key that no field explains is refused."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AliasChoices, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from runtime.bundle import Record

Size = Annotated[int, Field(gt=0, le=2**22)]
Depth = Annotated[int, Field(gt=0, le=1024)]
LayerTypes = tuple[Literal["linear_attention", "full_attention"], ...]
Bound = Annotated[float, BeforeValidator(lambda value: value.get("__float__") if isinstance(value, dict) else value)]
"""JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
Limits = tuple[Bound, Bound]


class Config(Record):
    """Fields take `transformers`' names and defaults. An option with one supported value is a `Literal`."""

    unused: ClassVar[frozenset[str]] = frozenset(
        {
            *("_name_or_path", "_attn_implementation_autoset", "architectures", "auto_map", "model_type"),
            *("transformers_version", "transformers.js_config", "unsloth_fixed", "unsloth_version"),
            *("dtype", "torch_dtype", "use_cache", "attention_dropout", "initializer_range"),
            *("bos_token_id", "eos_token_id", "pad_token_id"),
            *("num_logits_to_keep", "output_router_logits", "router_aux_loss_coef"),
        }
    )
    """Keys that have no bearing on the logits."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Depth
    tie_word_embeddings: bool = False
    max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_unused(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in cls.unused}

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        fields = dict(self)
        for name in ("layer_types", "mlp_layer_types"):
            if fields.get(name) is not None and len(fields[name]) != self.num_hidden_layers:
                raise ValueError(f"{name} must have num_hidden_layers entries")
        for name in ("num_experts", "num_local_experts", "n_routed_experts"):
            if name in fields and fields.get("num_experts_per_tok", 0) > fields[name]:
                raise ValueError(f"num_experts_per_tok is more than {name}")
        return self


class Rope(Record):
    rope_type: Literal["default", "llama3"] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat
    partial_rotary_factor: float = Field(gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    # With text alone, the axes of multimodal RoPE coincide.
    mrope_interleaved: bool = False
    mrope_section: tuple[int, ...] = ()

    def frequencies(self, head_size: int) -> Tensor:
        """Radians per position, for each rotated pair of channels."""
        rotated = int(head_size * self.partial_rotary_factor)
        frequencies = self.rope_theta ** -(torch.arange(0, rotated, 2) / rotated)
        if self.rope_type == "default":
            return frequencies
        turns = frequencies * self.original_max_position_embeddings / math.tau
        kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)
        return frequencies * (kept + (1 - kept) / self.factor)


class AttentionConfig(Config):
    """A model with rotary, grouped-query attention."""

    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0}

    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: PositiveInt = 2048
    attention_bias: bool = False
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: Rope

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Older configs spread the rotary settings over the top level and `rope_scaling`."""
        fields = dict(fields)
        spread = {key: fields.pop(key, default) for key, default in cls.rope_defaults.items()}
        nested = fields.pop("rope_scaling", None) or fields.get("rope_parameters") or {}
        return fields | {"rope_parameters": spread | nested if isinstance(nested, dict) else nested}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def frequencies(self) -> Tensor:
        return self.rope_parameters.frequencies(self.head_size)
