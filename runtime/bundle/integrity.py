"""Checks that a bundle's files are the ones that its build wrote."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.bundle.manifest import TOKENIZER, WEIGHTS, Manifest
from runtime.bundle.record import Record
from runtime.errors import DeltaportError
from runtime.receipts import recall, remember

SEAL = "digest"
_WORTH_REMEMBERING = 16 << 20
"""Smaller files are read on every load."""

Stamp = tuple[int, int, int]


class Digest(Record):
    sha256: str


def digest(file: Path, fresh: bool = False) -> str:
    """A large file is read again only if its size or its times have changed, or if `fresh` is set."""
    stat = file.stat()
    identity = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    large = stat.st_size >= _WORTH_REMEMBERING
    if large and not fresh and (known := recall(Digest, identity)):
        return known.sha256
    with file.open("rb") as content:
        found = Digest(sha256=hashlib.file_digest(content, "sha256").hexdigest())
    if large:
        remember(found, identity)
    return found.sha256


def stamp(stat: os.stat_result) -> Stamp:
    """Changes when a file is written or replaced."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def seal(fields: Mapping[str, Any]) -> str:
    """The digest of a manifest's other fields, however its JSON is spaced."""
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def sealed(manifest: Manifest) -> bytes:
    """The content of a manifest's file."""
    fields = json.loads(manifest.model_dump_json())
    return json.dumps(fields | {SEAL: seal(fields)}, separators=(",", ":")).encode()


def damaged(file: Path) -> DeltaportError:
    return DeltaportError(f"{file} is damaged: it has changed since the build. Copy or build it again")


def require(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise DeltaportError(f"the bundle {folder} is incomplete: it has no {name}")
    return folder / name


def verify(folder: Path, manifest: Manifest, fresh: bool) -> dict[str, Stamp]:
    """Returns the stamps that the files had before they were read."""
    stamps = {name: stamp(require(folder, name).stat()) for name in (WEIGHTS, TOKENIZER, *manifest.files)}
    if (size := (folder / WEIGHTS).stat().st_size) < (needed := manifest.weights_bytes):
        raise DeltaportError(f"{folder / WEIGHTS} is cut short: it has {size:,} of {needed:,} bytes")
    for name, expected in manifest.files.items():
        if digest(folder / name, fresh) != expected:
            raise damaged(folder / name)
    return stamps
