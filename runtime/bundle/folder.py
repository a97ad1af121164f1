"""Opens a bundle."""

import json
from dataclasses import dataclass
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

    @classmethod
    def open(cls, folder: str | Path, fresh: bool = False) -> Self:
        """Reads the manifest, and verifies the files that it names. With `fresh`, no earlier verification counts."""
        folder = Path(folder).expanduser().resolve()
        if not (folder / MANIFEST).is_file():
            raise DeltaportError(
                f"{folder} is not a bundle: it has no {MANIFEST}. Make one with python -m export.build"
            )
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise DeltaportError(f"{folder} has bundle format {version}, which needs a newer deltaport")
            manifest = Manifest.model_validate(format1.migrate(fields, folder) if version == 1 else fields)
        except (ValueError, KeyError, TypeError) as error:
            reason = describe(error) if isinstance(error, ValidationError) else repr(error)
            raise DeltaportError(f"{folder / MANIFEST} is damaged: {reason}") from None
        integrity.verify(folder, manifest, fresh)
        return cls(folder, manifest)

    def tensor(self, name: str) -> np.ndarray:
        """Maps a stored tensor into memory, read-only."""
        stored = self.manifest.tensors[name]
        return np.memmap(self.folder / WEIGHTS, stored.dtype, "r", stored.offset, stored.shape)
