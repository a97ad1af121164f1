"""The folder beside the output where a build keeps its work, so that it can resume and never shows half a bundle."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
import torch
from filelock import FileLock, Timeout
from pydantic import Field, JsonValue, ValidationError
from torch import Tensor

from export.genai.folder import RECORD, genai_files
from quantize.formats import Format
from runtime.bundle import MANIFEST, SELF_TEST, TEMPLATE, TOKENIZER, WEIGHTS, Manifest, Record
from runtime.bundle.integrity import sealed
from runtime.bundle.locks import patiently
from runtime.errors import DeltaportError

SUFFIX = ".partial"
LOCK, JOURNAL, STAGED, PREVIOUS, SCRATCH = "lock", "journal.json", "bundle", "previous", "scratch"


class Journal(Record):
    """What the staged weights file holds. It is rewritten only after what it tells of is on the disk."""

    key: str
    """A digest of everything that shapes the weights. Work under another key is discarded."""
    settings: dict[str, JsonValue]
    formats: dict[str, Format]
    done: tuple[str, ...] = ()
    matrix_errors: dict[str, float] = Field(default_factory=dict)
    layer_errors: dict[str, float] = Field(default_factory=dict)


@dataclass(frozen=True)
class Workspace:
    output: Path
    folder: Path

    @classmethod
    @contextmanager
    def claim(cls, output: str | Path) -> Iterator[Self]:
        """Locks the output against other builds. The system drops the lock of a process that dies."""
        output = Path(output).expanduser().resolve()
        _check_replaceable(output)
        self = cls(output, output.with_name(output.name + SUFFIX))
        self.folder.mkdir(parents=True, exist_ok=True)
        if foreign := {file.name for file in self.folder.iterdir()} - {LOCK, JOURNAL, STAGED, PREVIOUS, SCRATCH}:
            raise DeltaportError(f"the build needs {self.folder} for its work, but it holds {min(foreign)}")
        lock = FileLock(self.folder / LOCK, timeout=0, is_singleton=True)  # each Olive pass claims it again
        try:
            lock.acquire()
        except Timeout:
            raise DeltaportError(f"another build is writing {output}. Wait for it, or choose another folder") from None
        try:
            if (self.folder / PREVIOUS).exists() and not output.exists():  # killed between the renames of `publish`
                patiently((self.folder / PREVIOUS).rename, output)
            yield self
        except OSError as error:
            if self.read_journal() is None:
                raise
            raise DeltaportError(f"{error}. The same command resumes from the work in {self.folder}") from error
        finally:
            idle = lock.lock_counter == 1 and not any((self.folder / name).exists() for name in (JOURNAL, PREVIOUS))
            if idle:
                self.clear()
            lock.release()
            if idle:
                with suppress(OSError):  # another build has just moved in
                    patiently((self.folder / LOCK).unlink, missing_ok=True)
                    patiently(self.folder.rmdir)

    @property
    def staged(self) -> Path:
        return self.folder / STAGED

    @property
    def scratch(self) -> Path:
        (self.folder / SCRATCH).mkdir(exist_ok=True)
        return self.folder / SCRATCH

    def read_journal(self) -> Journal | None:
        with suppress(FileNotFoundError, ValidationError):
            if (self.staged / WEIGHTS).is_file():
                return Journal.model_validate_json((self.folder / JOURNAL).read_bytes())
        return None

    def write_journal(self, journal: Journal) -> None:
        with _durable(self.scratch / JOURNAL) as file:
            file.write(journal.model_dump_json().encode())
        patiently((self.scratch / JOURNAL).replace, self.folder / JOURNAL)

    def write_manifest(self, manifest: Manifest) -> None:
        with _durable(self.staged / MANIFEST) as file:
            file.write(sealed(manifest))

    def write_record(self, manifest: Manifest) -> None:
        """What the genai format has in place of a manifest."""
        with _durable(self.staged / RECORD) as file:
            file.write(manifest.model_dump_json().encode())

    def save(self, name: str, tensor: Tensor) -> None:
        with _durable(self.scratch / f"{name}.npy") as file:
            np.save(file, tensor.numpy())

    def load(self, name: str) -> Tensor:
        # The copy has PyTorch's alignment, on which the last bits of a matrix product can depend.
        return torch.from_numpy(np.load(self.scratch / f"{name}.npy")).clone()

    def find(self, name: str) -> Tensor | None:
        return self.load(name) if (self.scratch / f"{name}.npy").exists() else None

    def discard(self, name: str) -> None:
        patiently((self.scratch / f"{name}.npy").unlink, missing_ok=True)

    def clear(self) -> None:
        """Forgets all work. The journal goes first, so that it never tells of files that are gone."""
        patiently((self.folder / JOURNAL).unlink, missing_ok=True)
        for name in (STAGED, SCRATCH):
            _remove_folder(self.folder / name)

    def unstage(self) -> None:
        """Removes all but the weights from the staged bundle."""
        patiently((self.staged / MANIFEST).unlink, missing_ok=True)
        for file in self.staged.iterdir():
            if file.name != WEIGHTS:
                patiently(file.unlink)

    def publish(self) -> None:
        """Puts the staged bundle in the output's place."""
        _check_replaceable(self.output)
        previous = self.folder / PREVIOUS
        _remove_folder(previous)
        try:
            if self.output.exists():
                patiently(self.output.rename, previous)
            patiently(self.staged.rename, self.output)
        except OSError as error:
            raise DeltaportError(
                f"cannot replace {self.output} ({error.strerror}). Close what uses it and run the same command again"
            ) from None
        finally:
            if previous.exists() and not self.output.exists():
                patiently(previous.rename, self.output)
        _remove_folder(previous)
        self.clear()


def _check_replaceable(output: Path) -> None:
    """Only an empty folder, or one that holds what a build wrote and nothing else, is ever replaced."""
    if not output.exists():
        return
    if not output.is_dir():
        raise DeltaportError(f"{output} is a file. Name a new folder with -o")
    if output == Path.cwd().resolve() or os.path.ismount(output):
        raise DeltaportError(f"{output} cannot be renamed, as the build would do. Name a new folder in it with -o")
    if others := {file.name for file in output.iterdir()} - (_bundle_files(output) or genai_files(output)):
        raise DeltaportError(
            f"{output} holds other files than a bundle's, such as {min(others)}. Name a new folder with -o"
        )


def _bundle_files(folder: Path) -> set[str]:
    """The names that belong to the bundle in a folder, even a damaged one or one of another version."""
    if not ((folder / MANIFEST).is_file() and (folder / WEIGHTS).is_file()):
        return set()
    graphs = re.findall(rb'"([a-z0-9-]+\.onnx(?:\.gz)?)"', (folder / MANIFEST).read_bytes())
    return {MANIFEST, WEIGHTS, TOKENIZER, TEMPLATE, SELF_TEST, *map(bytes.decode, graphs)}


def _remove_folder(folder: Path) -> None:
    with suppress(OSError):  # it is missing, or in use until a later build removes it
        patiently(shutil.rmtree, folder)


@contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
