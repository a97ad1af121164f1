"""Reads safetensors checkpoints, one tensor at a time. No code and no pickle is ever run from one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runtime.errors import DeltaportError

INDEX = "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "U8": torch.uint8}


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str
    offset: int


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    config: dict[str, Any]
    entries: dict[str, Entry]

    @classmethod
    def open(cls, place: str | Path) -> Self:
        """Opens a folder, or the `config.json` in one."""
        path = Path(place).expanduser()
        if not path.exists():
            raise DeltaportError(f"{place} is neither a folder nor a hub name such as Qwen/Qwen3.5-0.8B")
        if path.suffix == ".gguf":
            raise DeltaportError(f"{path} is a GGUF file. Build from the model's original safetensors weights")
        # Not `resolve` on a file: in the hub's cache it is a link to a blob in another folder.
        folder = (path if path.is_dir() else path.parent).resolve()
        cached = folder.parent.name == "snapshots"
        name = folder.parents[1].name.rpartition("--")[2] if cached else folder.name
        entries = {name: entry for file in _weight_files(folder) for name, entry in _entries(file).items()}
        return cls(name, folder, read_json(folder / "config.json"), entries)

    @property
    def files(self) -> list[Path]:
        return sorted({entry.file for entry in self.entries.values()})

    def rows(self, name: str, which: slice | Tensor = slice(None)) -> Tensor:
        """Copies rows of a tensor as float32. The file is mapped only meanwhile, so nothing else stays in memory."""
        entry = self.entries[name]  # not through `safe_open`, which would parse the header again for every expert
        dtype = DTYPES[entry.dtype]
        mapped = np.memmap(entry.file, f"<i{dtype.itemsize}", "c", entry.offset, entry.shape or (1,))
        stored = torch.from_numpy(mapped).view(dtype)
        rows = stored[which.cpu() if isinstance(which, Tensor) else which].to(torch.float32, copy=True)
        if not rows.sum().isfinite():
            raise DeltaportError(f"tensor {name} in {self.entries[name].file.name} holds NaN or infinite values")
        return rows


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DeltaportError(f"{path.parent} has no {path.name}")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise DeltaportError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise DeltaportError(f"{path} must hold a JSON object")
    return fields


def _weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).is_file():
        shards = read_json(folder / INDEX).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise DeltaportError(f"{folder / INDEX} has no weight_map")
        names = sorted(set(map(str, shards.values())))
        for name in names:
            if Path(name).name != name:
                raise DeltaportError(f"{folder / INDEX} points outside its folder: {name}")
            if not (folder / name).is_file():
                raise DeltaportError(f"{folder} lacks the shard {name}")
        return [folder / name for name in names]
    if files := sorted(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors")):
        return files
    if any(folder.glob("*.gguf")):
        raise DeltaportError(f"{folder} holds only GGUF weights. Build from the model's original safetensors weights")
    if any(file.suffix in {".bin", ".pt", ".pth", ".ckpt"} for file in folder.iterdir()):
        raise DeltaportError(f"{folder} holds only pickled weights, which can run code. Convert them to safetensors")
    raise DeltaportError(f"{folder} has no safetensors weights")


def _entries(path: Path) -> dict[str, Entry]:
    try:
        with safe_open(path, "pt") as checked, path.open("rb") as raw:
            header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            fields = {name: header[name] for name in checked.keys()}  # noqa: SIM118
            return {
                n: Entry(path, tuple(f["shape"]), f["dtype"], raw.tell() + f["data_offsets"][0])
                for n, f in fields.items()
            }
    except SafetensorError as error:
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise DeltaportError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`") from None
        raise DeltaportError(f"{path} is cut short or damaged, so download it again: {error}") from None
