"""Turns PyTorch checkpoints into 4-bit ONNX models, and runs them. Start with `deltaport.load`."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deltaport.siblings import claim

claim("runtime")

if TYPE_CHECKING:
    from export.build import build
    from runtime import Conversation, DeltaportError, Logprob, Message, Model

__version__ = "0.2.0"
__all__ = ["Conversation", "DeltaportError", "Logprob", "Message", "Model", "build", "load"]


def load(model: str | Path, *arguments: Any, **options: Any) -> Model:
    """Loads what `deltaport run` would, after any download and build. The rest is for `Model.load`."""
    from deltaport.finder import obtain
    from runtime import Model

    return Model.load(obtain(str(model)), *arguments, **options)


def __getattr__(name: str) -> object:
    if name == "build":
        return import_module("deltaport.builder").exporter("build").build
    if name in __all__:
        return getattr(import_module("runtime"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
