"""Saved chats: a JSON file of messages that people can edit, and beside it the model's state, which is only a cache."""

import json
import os
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self

import numpy as np
from pydantic import ValidationError

from runtime.bundle import Record
from runtime.bundle.locks import patiently
from runtime.errors import DeltaportError, describe
from runtime.text.messages import Message

FORMAT, VERSION = "deltaport-chat", 2
MAX_BYTES = 1 << 30


class SavedChat(Record):
    format: Literal["deltaport-chat"] = "deltaport-chat"
    version: Literal[1, 2] = 2
    """Version 1 is the same, without pictures."""
    system: str | None = None
    think: bool | None = None
    dropped: list[Message] = []
    """The oldest turns, which no longer fit in the context."""
    messages: list[Message]

    @classmethod
    def read(cls, file: Path) -> Self:
        if file.stat().st_size > MAX_BYTES:
            raise DeltaportError(f"{file} is not a saved chat: it is larger than {MAX_BYTES >> 20} MiB")
        try:
            fields = json.loads(file.read_bytes())
        except UnicodeError:
            raise DeltaportError(f"{file} is not Unicode text. If it is a saved chat, save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise DeltaportError(f"{file} is not valid JSON: {error}") from None
        match fields:
            case {"format": "deltaport-chat", "version": int(version)} if version > VERSION:
                raise DeltaportError(f"{file} has chat format {version}, which needs a newer deltaport")
            case {"format": "deltaport-chat"}:
                try:
                    return cls.model_validate(fields)
                except ValidationError as error:
                    raise DeltaportError(f"{file} is damaged: {describe(error)}") from None
        raise DeltaportError(f'{file} is not a saved chat: it lacks "format": "{FORMAT}"')

    def write(self, file: Path, state: dict[str, np.ndarray]) -> None:
        """Replaces nothing but an earlier saved chat."""
        if file.exists() and file.stat().st_size:
            try:
                self.read(file)
            except DeltaportError as error:
                raise DeltaportError(f"{error}. It was left as it is: save under another name") from None
        if not file.parent.is_dir():
            raise DeltaportError(f"there is no folder {file.parent}")
        if len(content := self.model_dump_json(indent=2, exclude_none=True).encode() + b"\n") > MAX_BYTES:
            raise DeltaportError(f"the chat is larger than {MAX_BYTES >> 20} MiB, and could not be opened again")
        with _replacing(file) as out:
            out.write(content)
        # A state names the tokens that led to it, so one left by a crash at this point can do no harm.
        if state:
            with _replacing(_state_file(file), file) as out:  # It holds the chat's tokens.
                np.savez(out, allow_pickle=False, **state)
        else:
            patiently(_state_file(file).unlink, missing_ok=True)


def read_state(file: Path) -> dict[str, np.ndarray]:
    """The state that was saved with a chat. It is empty if that is missing or fails its checksums."""
    try:
        with _state_file(file).open("rb") as source, np.lib.npyio.NpzFile(source, allow_pickle=False) as arrays:
            return dict(arrays)
    except OSError, ValueError, EOFError, MemoryError, NotImplementedError, zipfile.BadZipFile:
        return {}


def _state_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.state.npz")


@contextmanager
def _replacing(file: Path, *others: Path) -> Iterator[BinaryIO]:
    """The file holds either its old or its new content, whenever the process stops.

    It stays as private as it was, and as the `others` are.
    """
    like = min((path.stat() for path in (file, *others) if path.exists()), key=lambda old: old.st_mode, default=None)
    file = file.resolve()
    partial = file.with_name(f"{file.name}.{os.getpid()}.partial")
    try:
        partial.touch(0o600 if like else 0o666)
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        patiently(partial.replace, file)
    finally:
        patiently(partial.unlink, missing_ok=True)
    if like:
        _copy_access(like, file)


def _copy_access(old: os.stat_result, file: Path) -> None:
    new = file.stat()
    with suppress(PermissionError):  # Only root can give a file away, and some file systems know no modes.
        if new.st_gid != old.st_gid:
            os.chown(file, -1, old.st_gid)
        file.chmod(stat.S_IMODE(old.st_mode))
        if new.st_uid != old.st_uid:
            os.chown(file, old.st_uid, -1)
