"""Reads safetensors checkpoints, one tensor at a time. No code and no pickle is ever run from one."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import DeltaportError

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HEAD = "lm_head.weight"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}
LFS_POINTER = b"version https://git-lfs"
MERGE = "Merge it into the model with merge_and_unload, and build from a folder that holds only the result"
WRAPPERS = (
    re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\."),
    re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+"),
    re.compile(r"(?<=language_model\.)(language_model\.)+"),
)
"""What trainers add to names: PyTorch's wrappers at any depth; DDP, PEFT and TRL in front; a repeated part."""


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES.get(self.dtype, torch.uint8).itemsize

    def rows(self, which: slice | Tensor) -> Tensor:
        """Copies rows as float32. The file is mapped only meanwhile, so nothing else stays in memory."""
        dtype = DTYPES[self.dtype]  # not through `safe_open`, which would parse the header again for every expert
        # Read-only, because a writable map counts in full against a limit on the process's memory.
        mapped = np.memmap(self.file, f"<i{dtype.itemsize}", "r", self.offset, self.shape or (1,))
        copied = np.array(mapped[which.cpu().numpy() if isinstance(which, Tensor) else which])
        return torch.from_numpy(copied).view(dtype).float()


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    entries: dict[str, Entry]
    adapter: Path | None = None
    """The folder of a LoRA adapter that is merged into the `entries`. `folder` is then that of its base."""

    @classmethod
    def open(cls, place: str | Path) -> Self:
        """Opens a folder, or the config or the weights in one."""
        path = Path(place).expanduser()
        if not path.exists():
            raise DeltaportError(f"{place} is neither a folder nor a hub name such as Qwen/Qwen3.5-0.8B")
        if path.suffix == ".gguf":
            raise DeltaportError(f"{path} is a GGUF file. Build from the model's original safetensors weights")
        # Not `resolve` on a file: in the hub's cache it is a link to a blob in another folder.
        folder = (path if path.is_dir() else path.parent).resolve()
        names = weight_files(folder, listing(folder))
        if path.is_file() and path.name not in {CONFIG, *names, *[INDEX] * (SINGLE not in names)}:
            raise DeltaportError(
                f"the checkpoint in {folder} is {CONFIG} with {names[0]}, and not {path.name}. "
                "Give that file one of those names, in a folder of its own"
            )
        return cls.of(folder, [read_header(folder / name) for name in names])

    @classmethod
    def of(cls, folder: Path, headers: list[dict[str, Entry]]) -> Self:
        """From the tensors of each file, under the names that they would have without a trainer's wrappers."""
        entries: dict[str, Entry] = {}
        for stored, entry in (item for header in headers for item in header.items()):
            if ".lora_" in stored:
                raise DeltaportError(f"{entry.file} holds a LoRA adapter ({stored}). {MERGE}")
            first = entries.setdefault(name := unwrapped(stored), entry)
            if first is not entry and first.file.exists() and entry.file.exists() and not same(first, entry):
                raise DeltaportError(f"{first.file.name} and {entry.file.name} in {folder} hold two versions of {name}")
        return cls(name_of(folder), folder, read_json(folder / CONFIG), entries)

    @property
    def place(self) -> Path:
        """From which it can be found again."""
        return self.adapter or self.folder

    @property
    def files(self) -> list[Path]:
        adapter = {self.adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)} if self.adapter else set()
        return sorted(adapter | {entry.file for entry in self.entries.values()})

    @cached_property
    def downloaded(self) -> bool:
        """If not, only the names, shapes and types of its tensors are known."""
        return all(file.exists() for file in self.files)

    @property
    def missing_bytes(self) -> int:
        missing = {file for file in self.files if not file.exists()}
        sizes = {(each.file, each.offset): each.nbytes for each in self.entries.values() if each.file in missing}
        return sum(sizes.values())  # a tied table has two entries

    def rows(self, name: str, which: slice | Tensor = slice(None)) -> Tensor:
        """Copies rows of a tensor as float32."""
        rows = self.entries[name].rows(which)
        if not rows.sum().isfinite():
            raise DeltaportError(f"tensor {name} in {self.entries[name].file.name} holds NaN or infinite values")
        return rows


def repository_of(folder: Path) -> str | None:
    """The hub's name for a folder in its cache."""
    cached = folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")
    return folder.parents[1].name.removeprefix("models--").replace("--", "/") if cached else None


def name_of(folder: Path) -> str:
    return (repository_of(folder) or folder.name).rpartition("/")[2]


def same(first: Entry, second: Entry) -> bool:
    """Whether two tensors hold the same values. It reads a few megabytes at a time."""
    if first == second:
        return True
    if first.shape != second.shape or not {first.dtype, second.dtype} <= DTYPES.keys():
        return False
    count, *row = first.shape or (1,)
    step = 1 + 2**22 // math.prod(row)
    runs = (slice(start, start + step) for start in range(0, count, step))
    return all(first.rows(run).equal(second.rows(run)) for run in runs)


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DeltaportError(f"{path.parent} has no {path.name}")
    if (content := path.read_bytes()).startswith(LFS_POINTER):
        raise DeltaportError(f"{path} is a Git LFS pointer: run `git lfs pull`")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DeltaportError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise DeltaportError(f"{path} does not hold a JSON object")
    return fields


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def listing(folder: Path) -> set[str]:
    return {file.name for file in folder.iterdir() if file.is_file()}


def weight_files(folder: Path, present: Collection[str]) -> list[str]:
    """Those of the files `present` that transformers loads. The JSON files among them must be in `folder`."""
    if ADAPTER_CONFIG in present and any(name.startswith("adapter_model.") for name in present):
        raise DeltaportError(f"{folder} holds a PEFT adapter beside other weights. Give each a folder of its own")
    chosen = read_json(folder / CONFIG).get("transformers_weights")
    if chosen := str(chosen or next((name for name in (SINGLE, INDEX) if name in present), "")):
        names = _shards(folder, chosen) if chosen.endswith(".index.json") else [chosen]
        for name in names:
            if Path(name).name != name:
                raise DeltaportError(f"the checkpoint in {folder} points outside its folder: {name}")
            if name not in present:
                raise DeltaportError(f"{folder} lacks the shard {name}")
        return names
    names = sorted(name for name in present if name.endswith(".safetensors"))
    if names and not any(name.startswith("pytorch_model") and ".bin" in name for name in present):
        return names
    if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in present):
        raise DeltaportError(f"{folder} has only pickled weights, which can run code. Convert them to {SINGLE}")
    if any(name.endswith(".gguf") for name in present):
        raise DeltaportError(f"{folder} holds only GGUF weights. Build from the model's original safetensors weights")
    raise DeltaportError(f"{folder} has no safetensors weights")


def read_header(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "numpy") as checked, path.open("rb") as raw:
            header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            fields = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return {
                n: Entry(path, tuple(f["shape"]), f["dtype"], raw.tell() + f["data_offsets"][0])
                for n, f in fields.items()
            }
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER:
                raise DeltaportError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`") from None
        raise DeltaportError(f"{path} is cut short or damaged, so download it again: {error}") from None


def _shards(folder: Path, index: str) -> list[str]:
    shards = read_json(folder / Path(index).name).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise DeltaportError(f"{folder / index} has no weight_map")
    return sorted(set(map(str, shards.values())))


def unwrapped(name: str) -> str:
    for wrapper in WRAPPERS:
        name = wrapper.sub("", name)
    return name
