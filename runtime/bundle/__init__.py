"""The bundle format: a manifest, one file of weights, graphs that refer to them, a tokenizer and a chat template."""

from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import (
    ALIGNMENT,
    MANIFEST,
    SELF_TEST,
    TEMPLATE,
    TOKENIZER,
    WEIGHTS,
    ChatSettings,
    Graph,
    Manifest,
    Program,
    Provider,
    Role,
    StoredMatrix,
    StoredTensor,
)
from runtime.bundle.record import Record

__all__ = [
    "ALIGNMENT",
    "MANIFEST",
    "SELF_TEST",
    "TEMPLATE",
    "TOKENIZER",
    "WEIGHTS",
    "Bundle",
    "ChatSettings",
    "Graph",
    "Manifest",
    "Program",
    "Provider",
    "Record",
    "Role",
    "StoredMatrix",
    "StoredTensor",
]
