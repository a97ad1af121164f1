"""Rotary positions, and the ways in which a config stretches them over a longer context."""

import math
from typing import Any, Literal

import torch
from pydantic import AliasChoices, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from runtime.bundle import Record


class Rope(Record):
    """`rope_parameters`, as transformers reads them."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(gt=1)
    partial_rotary_factor: float = Field(gt=0, le=1)
    max_position_embeddings: PositiveInt
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    # Llama 3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # YaRN
    beta_fast: float = Field(32.0, ge=0)
    beta_slow: float = Field(1.0, ge=0)
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _check_form(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, dict) for value in fields.values()):
            raise ValueError("must be the same for every kind of layer")
        kind = fields.get("rope_type", fields.get("type"))
        if kind in ("linear", "llama3") and not fields.get("factor"):
            raise ValueError(f"{kind} scaling needs a factor")
        return {key: value for key, value in fields.items() if value is not None}

    @property
    def stretch(self) -> float:
        return self.factor or self.max_position_embeddings / self.original_max_position_embeddings

    @property
    def context(self) -> int:
        """Model cards turn on YaRN or linear scaling without raising `max_position_embeddings`."""
        stretched = self.original_max_position_embeddings * self.stretch if self.rope_type in ("linear", "yarn") else 0
        return max(self.max_position_embeddings, int(stretched))

    @property
    def gain(self) -> float:
        """What YaRN multiplies the rotated channels of queries and keys by."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.stretch, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth

    def unscaled(self, head_size: int) -> Tensor:
        rotated = int(head_size * self.partial_rotary_factor)
        return self.rope_theta ** -(torch.arange(0, rotated, 2) / rotated)

    def frequencies(self, head_size: int) -> Tensor:
        """Radians per position, for each rotated pair of channels. Each is kept, slowed by the stretch, or between."""
        frequencies = self.unscaled(head_size)
        match self.rope_type:
            case "default":
                return frequencies
            case "linear":
                return frequencies / self.stretch
            case "llama3":
                turns = frequencies * self.original_max_position_embeddings / math.tau
                kept = _ramp(turns, self.low_freq_factor, self.high_freq_factor)
            case "yarn":
                kept = 1 - _ramp(torch.arange(len(frequencies)), *self._yarn_range(len(frequencies)))
        return frequencies * (kept + (1 - kept) / self.stretch)

    def _yarn_range(self, pairs: int) -> tuple[float, float]:
        """The pairs that make `beta_fast` and `beta_slow` turns over the original context."""
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return max(first, 0), min(last, 2 * pairs - 1)


def _ramp(x: Tensor, start: float, end: float) -> Tensor:
    return ((x - start) / (end - start or 0.001)).clamp(0, 1)
