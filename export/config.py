"""The parts of `config.json` that families share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from export.rope import Rope
from runtime.bundle import Record

Size = Annotated[int, Field(gt=0, le=2**22)]
Depth = Annotated[int, Field(gt=0, le=1024)]
LayerTypes = tuple[Literal["linear_attention", "full_attention"], ...]
Bound = Annotated[float, BeforeValidator(lambda value: value.get("__float__") if isinstance(value, dict) else value)]
"""JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
Limits = tuple[Bound, Bound]


def either(*names: str, **options: Any) -> Any:
    """A field with several names, of which the first that a config holds counts."""
    return Field(validation_alias=AliasChoices(*names), **options)


class Config(Record):
    """A key that no field explains is refused. An option with one supported value is a `Literal`."""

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

    @property
    def max_context(self) -> int | None:
        return self.max_position_embeddings


class AttentionConfig(Config):
    """A model with rotary, grouped-query attention."""

    rope_defaults: ClassVar[dict[str, float]] = {"rope_theta": 10_000.0, "partial_rotary_factor": 1.0}
    partial_rotary: ClassVar[bool] = True
    """Whether the model reads `partial_rotary_factor`."""
    yarn: ClassVar[bool] = False
    """Whether its definition hands `rotary_gain` to attention, without which YaRN would be wrong."""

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
        longest = fields.get("max_position_embeddings", cls.model_fields["max_position_embeddings"].default)
        spread = {key: fields.pop(key, None) or default for key, default in cls.rope_defaults.items()}
        nested = fields.pop("rope_scaling", None) or fields.get("rope_parameters") or {}
        if not isinstance(nested, dict):
            raise ValueError("rope_scaling and rope_parameters must be objects")
        rope = spread | {"original_max_position_embeddings": longest} | nested | {"max_position_embeddings": longest}
        if original := fields.pop("original_max_position_embeddings", None):
            rope["original_max_position_embeddings"] = original
        if not cls.partial_rotary:
            rope["partial_rotary_factor"] = 1.0
        return fields | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.rotary_gain != 1 and not self.yarn:
            raise ValueError(
                "YaRN needs a definition that passes rotary_gain to Attention, and yarn = True in its config"
            )
        return self

    @property
    def max_context(self) -> int:
        return self.rope_parameters.context

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def frequencies(self) -> Tensor:
        return self.rope_parameters.frequencies(self.head_size)

    @property
    def rotary_gain(self) -> float:
        return self.rope_parameters.gain


class StandardConfig(Config):
    """A family that transformers defines. Its fields, with transformers' defaults, hold every key that the model reads.

    Trainers and converters leave many others, which have no effect there and so have none here.
    """

    model_config = ConfigDict(extra="ignore")

    # The masks and caches of every family read these.
    is_causal: Literal[True] = True
    sliding_window: None = None
    attention_chunk_size: None = None
    kv_sharing_modes: None = None
    per_layer_config: None = None


class StandardAttentionConfig(AttentionConfig, StandardConfig):
    model_config = StandardConfig.model_config
    partial_rotary = False
    yarn = True
