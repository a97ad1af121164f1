"""Finds a checkpoint on the disk or on the Hugging Face hub. The hub's weights are fetched apart from the rest."""

import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from export.checkpoint import CONFIG, INDEX, SINGLE, Checkpoint, Entry, listing, read_header, read_json, weight_files
from export.families import family_of
from export.pipeline.progress import size
from export.tokenizer import ChatFiles
from export.vocabulary import MERGES, TIKTOKEN
from runtime.bundle import TOKENIZER
from runtime.errors import DeltaportError

HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+", re.ASCII)


def find_checkpoint(model: str | Path, definition: Path | None = None) -> Checkpoint:
    """Of weights that are not yet `downloaded`, this reads only the headers. `definition` is the user's own, if any."""
    if not (isinstance(model, str) and HUB_NAME.fullmatch(model)) or Path(model).exists():
        return Checkpoint.open(model)
    with _hub_errors(model):
        folder = Path(hub.snapshot_download(model, allow_patterns=["*.json", "*.jinja"], ignore_patterns="*/*.json"))
        if not (folder / TOKENIZER).exists():
            hub.snapshot_download(model, revision=folder.name, allow_patterns=[MERGES, TIKTOKEN])
    if _has_weights(folder):
        return Checkpoint.open(folder)
    if (folder / CONFIG).exists():  # before a request for each of hundreds of shards
        config = read_json(folder / CONFIG)
        family_of(config, definition).parse(config)
        ChatFiles.read(folder, config)
    with _hub_errors(model), ThreadPoolExecutor(8) as pool:
        present = [name for name in hub.list_repo_files(model, revision=folder.name) if "/" not in name]
        files = [folder / name for name in weight_files(folder, present)]
        return Checkpoint.of(folder, list(pool.map(partial(_header, model), files)))


def download_weights(name: str, checkpoint: Checkpoint) -> None:
    """Completes what `find_checkpoint(name)` found, from the same commit."""
    missing = {file for file in checkpoint.files if not file.exists()}
    needed = sum(entry.nbytes for entry in checkpoint.entries.values() if entry.file in missing)
    if needed > (free := shutil.disk_usage(checkpoint.folder).free):
        raise DeltaportError(
            f"downloading {name} needs {size(needed)} of disk in {checkpoint.folder.parents[2]}, which has "
            f"{size(free)} free. HF_HUB_CACHE names another place"
        )
    with _hub_errors(name):
        hub.snapshot_download(name, revision=checkpoint.folder.name, allow_patterns=[file.name for file in missing])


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


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise DeltaportError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise DeltaportError(f"{name} is neither a folder nor a model on the hub. Check the spelling") from None
    except errors.LocalEntryNotFoundError:
        raise DeltaportError(
            f"{name} is not cached, and the hub did not serve it. Check the name and the network"
        ) from None
    except (errors.HTTPError, errors.SafetensorsParsingError, OSError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise DeltaportError(f"could not download {name}: {reason}. The same command tries again") from None
