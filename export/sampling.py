"""How a checkpoint wants to be sampled: by its generation config, and where that is silent by its model card."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from runtime.errors import DeltaportError, describe

Values = dict[str, float]

DEFAULTS = {"temperature": 1.0, "top_k": 50.0, "top_p": 1.0}
QWEN = {"temperature": 0.7, "top_k": 20.0, "top_p": 0.8, "presence_penalty": 1.5}
QWEN_REASONING, QWEN_CODING = {"temperature": 1.0, "top_p": 0.95}, {"temperature": 0.6, "top_p": 0.95}
UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "exponential_decay_length_penalty", "stop_strings"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), 0),
}
"""Options that change which token transformers picks, each with the value that turns it off."""


class GenerationConfig(BaseModel):
    """What matters here of generation_config.json. A config.json may hold the same keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)

    @classmethod
    def parse(cls, fields: dict[str, Any], file: Path) -> Self:
        for name, off in UNSUPPORTED.items():
            if fields.get(name) and fields[name] != off:
                raise DeltaportError(f"{file} sets {name}, which the runtime cannot apply. Build a copy without it")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise DeltaportError(f"{file} is not valid: {describe(error)}") from None

    @property
    def stop_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []

    def sampling(self, config: dict[str, Any]) -> tuple[Values, Values]:
        """The values for a model with this config.json, and those that differ in a reply that reasons."""
        given = self.model_dump(exclude={"eos_token_id", "do_sample"}, exclude_none=True)
        if self.top_k == -1:  # vLLM's way to turn it off
            given["top_k"] = 0
        if self.do_sample is False or self.temperature == 0:
            given.pop("presence_penalty", None)
            return DEFAULTS | given | {"temperature": 0}, {}
        if str(config.get("model_type")).startswith("qwen3_5"):
            return _qwen(given, config)
        return DEFAULTS | given, {}


def _qwen(given: Values, config: dict[str, Any]) -> tuple[Values, Values]:
    """Qwen's cards have values for each mode, but its generation configs hold only one of the sets for reasoning."""
    published = next((values for values in (QWEN_REASONING, QWEN_CODING) if values.items() <= given.items()), {})
    own = {name: value for name, value in given.items() if name not in published}
    if own.get("repetition_penalty", 1) != 1:  # in place of the card's penalty
        own.setdefault("presence_penalty", 0)
    reasoning = dict(published or QWEN_REASONING)
    # The dense models from 3.6 on, which these two marks tell from 3.5, reason without a penalty.
    later = published is QWEN_REASONING or "output_gate_type" in (config.get("text_config") or config)
    if published is QWEN_CODING or (later and "moe" not in config["model_type"]):
        reasoning["presence_penalty"] = 0
    return QWEN | own, {name: value for name, value in reasoning.items() if name not in own}
