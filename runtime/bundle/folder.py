"""Opens a bundle."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import ValidationError

from runtime.bundle import format1, integrity
from runtime.bundle.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS, Manifest
from runtime.errors import DeltaportError, describe


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    stamps: Mapping[str, integrity.Stamp] = field(default_factory=dict)
    """Of the files, as they were verified."""

    @classmethod
    def open(cls, folder: str | Path, fresh: bool = False) -> Self:
        """Reads the manifest, and verifies the files that it names. With `fresh`, no earlier verification counts."""
        manifest = read_manifest(folder := Path(folder).expanduser().resolve())
        return cls(folder, manifest, integrity.verify(folder, manifest, fresh))

    def file(self, name: str) -> Path:
        """The path of a file that is still the one that was verified. Graphs and weights load when first needed."""
        self.check(name, integrity.require(self.folder, name).stat())
        return self.folder / name

    def check(self, name: str, stat: os.stat_result) -> None:
        if self.stamps.get(name) not in (None, integrity.stamp(stat)):
            raise DeltaportError(f"{self.folder / name} has changed since the model was loaded. Load it again")

    def tensor(self, name: str) -> np.ndarray:
        """Maps a stored tensor into memory, read-only."""
        stored = self.manifest.tensors[name]
        return np.memmap(self.file(WEIGHTS), stored.dtype, "r", stored.offset, stored.shape)


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise DeltaportError(f"{folder} is not a bundle: it has no {MANIFEST}. Make one with deltaport build")
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise DeltaportError(f"{folder} has bundle format {version}, which needs a newer deltaport")
        promised = fields.pop(integrity.SEAL, None)
        manifest = Manifest.model_validate(format1.migrate(fields, folder) if version == 1 else fields)
    except (ValueError, KeyError, TypeError) as error:
        reason = describe(error) if isinstance(error, ValidationError) else repr(error)
        raise DeltaportError(f"{folder / MANIFEST} is damaged: {reason}") from None
    read = fields | {"programs": {name: fields["programs"][name] for name in manifest.programs}}
    if promised is not None and promised not in map(integrity.seal, (fields, read)):
        raise integrity.damaged(folder / MANIFEST)
    return manifest
