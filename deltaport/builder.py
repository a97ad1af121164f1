"""The way into `export`, which only an installation with the build extra can import."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deltaport.siblings import claim
from runtime.errors import DeltaportError


def exporter(module: str) -> Any:
    if not all(map(find_spec, ("torch", "olive", "onnx", "safetensors"))):
        raise DeltaportError(
            'building from a checkpoint needs the build extra. In a clone of deltaport, run: pip install ".[build]"'
        )
    claim("quantize")
    claim("export")
    return import_module(f"export.{module}")


def build(model: str, output: str | Path | None, stored: str | None = None, **options: Any) -> str:
    """Builds with progress on standard error, and returns the summary. `stored` is its name in the store."""
    exporter("pipeline.progress").show_progress()
    builder = exporter("build")
    return builder.summary(builder.build(model, output, **options), "deltaport run", stored)
