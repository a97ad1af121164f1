"""Downloads from the Hugging Face hub, which resume where they stopped and are verified."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers

from runtime.bundle.integrity import digest
from runtime.bundle.locks import patiently
from runtime.errors import DeltaportError

CARD = "README.md"


def download(repository: str, commit: str, file: Path, sha256: str | None = None) -> None:
    """Fetches the repository's file of that name. The hub's own client would start it again after an interruption."""
    partial, url = file.with_name(f"{file.name}.partial"), hub.hf_hub_url(repository, file.name, revision=commit)
    with hub_errors(repository), FileLock(file.with_name(".download.lock")):
        if file.exists():
            return
        found = hub.get_hf_file_metadata(url)
        if sha256 is None and re.fullmatch("[0-9a-f]{64}", found.etag or ""):
            sha256 = found.etag
        with partial.open("ab", buffering=0) as out:
            if found.size is None or out.tell() < found.size:
                headers, done = build_hf_headers(), out.tell()
                http_get(
                    url, out, resume_size=done, expected_size=found.size, headers=headers, displayed_filename=file.name
                )
        if sha256 and digest(partial, fresh=True) != sha256:
            partial.unlink()
            raise DeltaportError(f"{file.name} of {repository} arrived damaged. The same command tries again")
        patiently(partial.replace, file)


@contextmanager
def hub_errors(name: str, doing: str = "download") -> Iterator[None]:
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
        raise DeltaportError(f"could not {doing} {name}: {reason}. The same command tries again") from None
