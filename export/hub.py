"""Finds a checkpoint on the disk, or downloads it from the Hugging Face hub."""

import re
from pathlib import Path

from export.checkpoint import Checkpoint, read_json
from export.families import family_of
from runtime.errors import DeltaportError

HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+", re.ASCII)


def find_checkpoint(model: str | Path, definition: Path | None = None) -> Checkpoint:
    """`definition` is the user's own, if there is one. It judges the config before a download."""
    remote = isinstance(model, str) and HUB_NAME.fullmatch(model) and not Path(model).exists()
    return Checkpoint.open(_download(str(model), definition) if remote else model)


def _download(name: str, definition: Path | None) -> Path:
    """Fetches the config first, so that a model which cannot be built costs no long download."""
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=["config.json"]))
        config = read_json(folder / "config.json")
        family_of(config, definition).parse(config)
        wanted = ["*.json", "*.jinja", "*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*", "consolidated*"]))
    except errors.GatedRepoError:
        raise DeltaportError(f"{name} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise DeltaportError(f"{name} is neither a folder nor a model on the hub. Check the spelling") from None
    except errors.LocalEntryNotFoundError:
        raise DeltaportError(
            f"{name} is not cached, and the hub did not serve it. Check the name and the network"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise DeltaportError(f"could not download {name}: {' '.join(str(error).split())}") from None
