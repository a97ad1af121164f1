"""The supported architectures, by the `model_type` in their config."""

from typing import Any

from export.checkpoint import Checkpoint
from export.definition import Definition
from export.families.llama import Llama
from export.families.qwen3_5 import Qwen35
from runtime.errors import DeltaportError

FAMILIES: dict[str, type[Definition[Any]]] = {
    "llama": Llama,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
}


def family_of(config: dict[str, Any]) -> type[Definition[Any]]:
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        raise DeltaportError(
            f"model_type {config.get('model_type')!r} is not supported. These are: {', '.join(FAMILIES)}"
        )
    return family


def define(checkpoint: Checkpoint) -> Definition[Any]:
    return family_of(checkpoint.config)(checkpoint)
