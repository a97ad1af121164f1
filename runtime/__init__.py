"""Runs a bundle on DirectML, WebGPU or the CPU. Start with `Model.load`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this when it is imported.

if TYPE_CHECKING:
    from runtime.conversation import Conversation
    from runtime.errors import DeltaportError
    from runtime.model import Model
    from runtime.text.logprobs import Logprob
    from runtime.text.messages import Message

__all__ = ["Conversation", "DeltaportError", "Logprob", "Message", "Model"]
_HOMES = {
    "Conversation": "conversation",
    "DeltaportError": "errors",
    "Logprob": "text.logprobs",
    "Message": "text.messages",
    "Model": "model",
}


def __getattr__(name: str) -> object:
    """Imports a public name on first use, so that the doctor still starts where ONNX Runtime is broken."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
