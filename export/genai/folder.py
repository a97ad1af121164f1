"""The files of a model in the genai format."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from export.checkpoint import CONFIG
from runtime.bundle import TEMPLATE, TOKENIZER, WEIGHTS, Manifest

GRAPH, RECORD = "model.onnx", "deltaport.json"
GENAI_CONFIG, TOKENIZER_CONFIG = "genai_config.json", "tokenizer_config.json"


@dataclass(frozen=True)
class GenaiFolder:
    folder: Path
    manifest: Manifest
    """The record of the build: a manifest without programs. Nothing that runs the model reads it."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(folder, Manifest.model_validate_json((folder / RECORD).read_bytes()))


def genai_files(folder: Path) -> set[str]:
    """The names that belong to the model in a folder, if a build of ours wrote it."""
    if not (folder / RECORD).is_file():
        return set()
    return {RECORD, GRAPH, WEIGHTS, CONFIG, GENAI_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TEMPLATE}
