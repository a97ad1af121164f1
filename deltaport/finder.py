"""From what a user calls a model to the folder of its bundle."""

import hashlib
import re
import sys
from pathlib import Path

from deltaport import store
from runtime.bundle import MANIFEST
from runtime.errors import DeltaportError
from runtime.places import HUB_NAME


def locate(model: str) -> Path:
    """A bundle that exists already."""
    if found := _existing(model):
        return found
    raise DeltaportError(f"{model} is neither a bundle's folder nor a stored model. `deltaport list` shows those")


def obtain(model: str) -> Path:
    """The same, or else one that is downloaded or built, once, and stored."""
    if found := _existing(model):
        return found
    path = Path(model).expanduser()
    if not path.exists() and not HUB_NAME.fullmatch(model):
        raise DeltaportError(f"{model} is no stored model, no folder, and no hub name such as Qwen/Qwen3.5-0.8B")
    name = _local_name(path) if path.exists() else model
    with store.locked(name):
        if not store.find(name):
            _add(model, name, from_hub=not path.exists())
    return store.folder(store.find(name) or name)


def default_name(model: str) -> str:
    """Under which a build of `model` is stored."""
    if not (path := Path(model).expanduser()).exists():
        return model
    return "-".join(re.findall(r"\w+(?:\.\w+)*", _folder(path).name))[:80].strip(".-") or "model"


def _existing(model: str) -> Path | None:
    path = Path(model).expanduser()
    if (path / MANIFEST).is_file():
        return path
    if model not in store.bundles() and any(path.glob("*config.json")):  # a checkpoint comes before a shortened name
        return None
    return store.folder(name) if (name := store.find(model)) else None


def _add(model: str, name: str, from_hub: bool) -> None:
    from deltaport import builder, sharing  # the hub's client takes long to import

    if not (from_hub and sharing.pull(name)):
        print(builder.build(model, store.folder(name), name), file=sys.stderr)


def _local_name(path: Path) -> str:
    """It changes with the checkpoint's files, so that more training never meets an old bundle."""
    files = sorted(file for file in _folder(path).iterdir() if file.suffix in (".json", ".jinja", ".safetensors"))
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return f"{default_name(str(path))}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]}"


def _folder(path: Path) -> Path:
    return (path if path.is_dir() else path.parent).resolve()
