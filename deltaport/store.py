"""The folder in which bundles are kept by name. A bundle appears in it whole, by a rename, or not at all."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.bundle import MANIFEST
from runtime.bundle.locks import patiently
from runtime.errors import DeltaportError
from runtime.places import home

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?!.*(?:--|\.partial$)){_PART}(?:/{_PART})?")


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def folder(name: str, kind: str = "models") -> Path:
    if not is_name(name):
        raise DeltaportError(f"{name!r} cannot name a stored model. Use letters, digits, dots and single dashes")
    return home() / kind / name.replace("/", "--")


def bundles() -> dict[str, Path]:
    found = {file.parent.name.replace("--", "/"): file.parent for file in (home() / "models").glob(f"*/{MANIFEST}")}
    return {name: found[name] for name in sorted(filter(is_name, found), key=str.lower)}


def find(name: str) -> str | None:
    """A stored name, from any case of it, or from its part after the owner if no other has the same."""
    names = list(bundles())
    matches = [each for each in names if each == name] or [each for each in names if each.lower() == name.lower()]
    matches = matches or [each for each in names if each.lower().endswith(f"/{name.lower()}")]
    if len(matches) > 1:
        raise DeltaportError(f"{name} could mean {' or '.join(matches)}")
    return matches[0] if matches else None


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Waits for any other command that is changing this model. The system drops the lock of one that dies."""
    from filelock import FileLock, Timeout  # slow to import, and a chat with a stored model takes no lock

    file = folder(name.lower(), "locks")
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print(f"Waiting for another command that is working on {name}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove(name: str) -> str:
    """Deletes a bundle with any unfinished download or build of it, and returns its whole name."""
    name = find(name) or name
    bundle, trash = folder(name), folder(name, "trash")
    places = [bundle, bundle.with_name(f"{bundle.name}.partial"), folder(name, "downloads")]
    if not any(map(os.path.lexists, [*places, trash])):
        raise DeltaportError(f"no model named {name} is stored. `deltaport list` shows them")
    with locked(name):
        _delete(trash)
        trash.parent.mkdir(exist_ok=True)
        for place in filter(os.path.lexists, places):
            patiently(place.rename, trash)
            _delete(trash)
    return name


def _delete(place: Path) -> None:
    """Of a link, only the link."""
    if place.is_symlink() or place.is_junction():
        place.unlink()
    elif place.exists():
        patiently(shutil.rmtree, place)
