"""Finds a checkpoint on the disk or on the Hugging Face hub. The hub's weights are fetched apart from the rest."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub

from export.adapter import Adapter, merged
from export.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    SINGLE,
    Checkpoint,
    Entry,
    listing,
    read_header,
    read_json,
    repository_of,
    weight_files,
)
from export.families import family_of
from export.tokenizer import ChatFiles
from export.vocabulary import MERGES, TIKTOKEN
from runtime.bundle import TOKENIZER
from runtime.errors import DeltaportError
from runtime.hub import CARD, download, hub_errors
from runtime.places import HUB_NAME
from runtime.units import size


def find_checkpoint(model: str | Path, definition: Path | None = None, base: str | None = None) -> Checkpoint:
    """Of weights that are not yet `downloaded`, this reads only the headers. `definition` is the user's own, if any.

    An adapter is merged into `base`, by default the one that it names.
    """
    folder = _folder(model)
    if not _is_adapter(folder):
        if base:
            raise DeltaportError(f"--base is for a LoRA adapter, and {model} is none")
        return _checkpoint(model, folder, definition)
    adapter = Adapter.read(folder := folder.resolve())
    if _is_remote(model):
        with hub_errors(str(model)):
            hub.snapshot_download(str(model), revision=folder.name, allow_patterns=ADAPTER_WEIGHTS)
    name = base or adapter.base_model_name_or_path
    if not name or not (_is_remote(name) or Path(name).expanduser().exists()):
        raise DeltaportError(
            f"the adapter's base, {name or 'which it does not name'}, is not here. Give it with --base"
        )
    return merged(_checkpoint(name, _folder(name, None if base else adapter.revision), definition), folder, adapter)


def _is_remote(model: str | Path) -> bool:
    return isinstance(model, str) and bool(HUB_NAME.fullmatch(model)) and not Path(model).exists()


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not {SINGLE, INDEX} & listing(folder)


def _folder(model: str | Path, revision: str | None = None) -> Path:
    """That of a model on the hub gets all but its weights."""
    if not _is_remote(model):
        path = Path(model).expanduser()
        return path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    with hub_errors(name := str(model)):
        small = ["*.json", "*.jinja"]
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=small, ignore_patterns="*/*.json"))
        if not (folder / TOKENIZER).exists():
            hub.snapshot_download(name, revision=folder.name, allow_patterns=[MERGES, TIKTOKEN])
    with suppress(DeltaportError), hub_errors(name):  # it only names the licence, and a cache may lack it
        hub.snapshot_download(name, revision=folder.name, allow_patterns=CARD)
    return folder


def _checkpoint(place: str | Path, folder: Path, definition: Path | None) -> Checkpoint:
    if not _is_remote(place):
        return Checkpoint.open(place)
    model = str(place)
    if _has_weights(folder):
        return Checkpoint.open(folder)
    if (folder / CONFIG).exists():  # before a request for each of hundreds of shards
        config = read_json(folder / CONFIG)
        family_of(config, definition).parse(config)
        ChatFiles.read(folder, config)
    with hub_errors(model), ThreadPoolExecutor(8) as pool:
        present = [name for name in hub.list_repo_files(model, revision=folder.name) if "/" not in name]
        files = [folder / name for name in weight_files(folder, present)]
        return Checkpoint.of(folder, list(pool.map(partial(_header, model), files)))


def download_weights(checkpoint: Checkpoint) -> None:
    """Completes what `find_checkpoint` found, from the same commit."""
    name = repository_of(checkpoint.folder)
    assert name
    if (needed := checkpoint.missing_bytes) > (free := shutil.disk_usage(checkpoint.folder).free):
        raise DeltaportError(
            f"downloading {name} needs {size(needed)} of disk in {checkpoint.folder.parents[2]}, which has "
            f"{size(free)} free. HF_HUB_CACHE names another place"
        )
    for file in checkpoint.files:
        if not file.exists():
            download(name, checkpoint.folder.name, file)


def _has_weights(folder: Path) -> bool:
    """If the cache has them all, a build needs no network."""
    with suppress(DeltaportError):
        return bool({SINGLE, INDEX} & (present := listing(folder)) and weight_files(folder, present))
    return False


def _header(name: str, file: Path) -> dict[str, Entry]:
    if file.exists():
        return read_header(file)
    header = hub.parse_safetensors_file_metadata(name, file.name, revision=file.parent.name)
    return {
        key: Entry(file, tuple(each.shape), each.dtype, each.data_offsets[0]) for key, each in header.tensors.items()
    }
