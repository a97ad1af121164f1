"""Bundles on the Hugging Face hub."""

import re
import shutil
import sys
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from deltaport import store
from deltaport.card import model_card
from runtime.bundle import MANIFEST, Bundle
from runtime.bundle.folder import read_manifest
from runtime.bundle.locks import patiently
from runtime.errors import DeltaportError
from runtime.hub import CARD, download, hub_errors
from runtime.units import size


def pull(repository: str) -> bool:
    """Stores the bundle that a repository holds. Returns False if it holds none."""
    with hub_errors(repository):
        try:
            cached = Path(hub.hf_hub_download(repository, MANIFEST))
        except errors.EntryNotFoundError:  # also without a network, where a cached checkpoint may still serve
            return False
    if not (version := re.search(rb'"format_version":\s*(\d+)', cached.read_bytes())):
        return False
    if version[1] == b"1":
        raise DeltaportError(f"{repository} holds a bundle of format 1, whose files cannot be verified")
    manifest, commit = read_manifest(cached.parent), cached.parent.name
    staged = store.folder(repository, "downloads") / commit
    for stale in set(staged.parent.glob("*")) - {staged}:
        shutil.rmtree(stale)
    staged.mkdir(parents=True, exist_ok=True)

    needed = manifest.weights_bytes - sum(file.stat().st_size for file in staged.iterdir())
    if needed > (free := shutil.disk_usage(staged).free):
        raise DeltaportError(f"{repository} needs {size(needed)} more in {staged.parents[2]}, which has {size(free)}")
    print(f"Downloading {repository}: {size(manifest.weights_bytes)}, already built", file=sys.stderr)
    for name, sha256 in manifest.files.items():
        download(repository, commit, staged / name, sha256)
    shutil.copyfile(cached, staged / MANIFEST)
    for leftover in [file for file in staged.iterdir() if file.name not in {MANIFEST, *manifest.files}]:
        leftover.unlink()
    Bundle.open(staged)
    store.folder(repository).parent.mkdir(exist_ok=True)
    patiently(staged.rename, store.folder(repository))
    staged.parent.rmdir()
    return True


def push(folder: Path, repository: str, private: bool, origin: dict[str, str]) -> str:
    """Uploads the bundle's own files and a card, in one commit. `origin` overrides what the build recorded."""
    manifest = Bundle.open(folder, fresh=True).manifest
    if manifest.format_version == 1:
        raise DeltaportError(f"{folder} has format 1, whose files cannot be verified after a download. Build it again")
    card, api = model_card(manifest, repository, origin), hub.HfApi()
    if not hub.get_token():
        raise DeltaportError("uploading needs an account on the hub: run `hf auth login`")
    with hub_errors(repository, "upload"):
        address = api.create_repo(repository, private=private, exist_ok=True)
        if private and not api.model_info(repository).private:
            raise DeltaportError(f"{repository} exists and is public. Name a new repository, or leave out --private")
        present = set(api.list_repo_files(repository)) - {".gitattributes"}
        if present and MANIFEST not in present:
            raise DeltaportError(f"{repository} holds other files than a bundle's, such as {min(present)}")
        files = [hub.CommitOperationAdd(name, folder / name) for name in (MANIFEST, *manifest.files)]
        api.create_commit(
            repository, [*files, hub.CommitOperationAdd(CARD, card.encode())], commit_message=manifest.name
        )
    return str(address)
