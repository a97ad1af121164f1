"""The supported architectures, by the `model_type` in their config."""

from pathlib import Path
from typing import Any

from export.checkpoint import Checkpoint
from export.definition import Definition
from export.families.bitnet import BitNet
from export.families.falcon_h1 import FalconH1
from export.families.kimi_linear import KimiLinear
from export.families.llama import Llama
from export.families.minimax import MiniMax
from export.families.nemotron_h import NemotronH
from export.families.own import own_family
from export.families.qwen import Qwen2, Qwen3
from export.families.qwen3_5 import Qwen35
from export.families.qwen3_5_moe import Qwen3Next, Qwen35Moe
from runtime.errors import DeltaportError

FAMILIES: dict[str, type[Definition[Any]]] = {
    "bitnet": BitNet,
    "falcon_h1": FalconH1,
    "kimi_linear": KimiLinear,
    "llama": Llama,
    "minimax": MiniMax,
    "minimax_m1": MiniMax,
    "minimax_text_01": MiniMax,
    "nemotron_h": NemotronH,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35Moe,
    "qwen3_next": Qwen3Next,
}


def family_of(config: dict[str, Any], file: str | Path | None = None) -> type[Definition[Any]]:
    """The family in the user's own `file`, or else the one that the config names."""
    if file is not None:
        return own_family(Path(file).expanduser())
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        raise DeltaportError(
            f"model_type {config.get('model_type')!r} is not supported. These are: {', '.join(FAMILIES)}. "
            "For a model of your own, add --definition FILE"
        )
    return family


def define(checkpoint: Checkpoint, file: str | Path | None = None) -> Definition[Any]:
    return family_of(checkpoint.config, file)(checkpoint)
