"""Checks that a bundle's files are the ones that its build wrote."""

import hashlib
from pathlib import Path

from runtime.bundle.manifest import TOKENIZER, WEIGHTS, Manifest
from runtime.bundle.record import Record
from runtime.errors import DeltaportError
from runtime.receipts import recall, remember

_WORTH_REMEMBERING = 16 << 20
"""Smaller files are read on every load."""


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


def require(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise DeltaportError(f"the bundle {folder} is incomplete: it has no {name}")
    return folder / name


def verify(folder: Path, manifest: Manifest, fresh: bool) -> None:
    for name in (WEIGHTS, TOKENIZER, *manifest.files):
        require(folder, name)
    needed = max((tensor.offset + tensor.nbytes for tensor in manifest.tensors.values()), default=0)
    if (size := (folder / WEIGHTS).stat().st_size) < needed:
        raise DeltaportError(f"{folder / WEIGHTS} is cut short: it has {size:,} of {needed:,} bytes")
    for name, expected in manifest.files.items():
        if digest(folder / name, fresh) != expected:
            raise DeltaportError(f"{folder / name} is damaged: it has changed since the build. Copy or build it again")
