"""The bundle format: a manifest, one file of weights, graphs that refer to them, a tokenizer and a chat template."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt, ValidationError

from runtime.errors import DeltaportError, describe

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, TOKENIZER, TEMPLATE = "manifest.json", "weights.bin", "tokenizer.json", "chat_template.jinja"
ALIGNMENT = 64
"""Every tensor starts at a multiple of this many bytes."""
VERIFY_WIDTH = 16
"""The most tokens that one call can verify and partly take back."""
CANDIDATES = 128
"""How many of the best logits a GPU's head graph picks from each row."""
POSITION_BASE = 2048
"""A position is fed as two digits in this base, which float16 holds exactly, so that one upload carries a call."""

GraphFile = Annotated[str, Field(pattern=r"^[a-z0-9-]+\.onnx$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StoredTensor(Record):
    """Where a little-endian, row-major tensor lies in the weights file."""

    dtype: Literal["float32", "float16", "uint8"]
    shape: tuple[PositiveInt, ...]
    offset: NonNegativeInt

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class StoredMatrix(Record):
    """A quantized matrix NAME of shape (..., rows, columns), whose values are (code - zero) * scale.

    Columns are padded to whole blocks, and codes are packed from the low bits up, as `MatMulNBits` reads them:
    NAME.codes is uint8 (..., rows, blocks, block * bits / 8), NAME.scales is float16 (..., rows, blocks), and
    NAME.zeros is uint8 (..., rows, ceil(blocks * bits / 8)). Without NAME.zeros, every zero is 2 ** (bits - 1).
    """

    bits: Literal[2, 4, 8]
    block: Literal[16, 32, 64, 128, 256]


class StateTensor(Record):
    """A recurrent state, or an attention cache: that is one whose axis 2 is "context"."""

    dtype: Literal["float32", "float16"]
    shape: tuple[PositiveInt | Literal["context"], ...]
    in_place: bool = False
    """Whether a call may write the next recurrent state over this one."""

    @property
    def is_cache(self) -> bool:
        return "context" in self.shape

    def sized(self, context: int) -> tuple[int, ...]:
        return tuple(context if size == "context" else size for size in self.shape)


class Program(Record):
    """The graphs that run the model on one kind of provider."""

    provider: Literal["cpu", "dml"]
    needs: tuple[str, ...] = ()
    """The `com.microsoft` operators that older versions of ONNX Runtime lack."""
    widths: tuple[PositiveInt, ...]
    """On DirectML, the numbers of tokens that there are graphs for. On the CPU, the most that one call reads."""
    speculates: bool
    states: dict[str, StateTensor]
    graphs: dict[str, GraphFile]


class ChatSettings(Record):
    stop_tokens: tuple[NonNegativeInt, ...] = ()
    special_tokens: dict[str, str] = {}
    """Variables of the chat template, such as `bos_token`."""
    sampling: dict[str, float] = {}
    """Defaults for the fields of `Sampling`."""
    thinking_sampling: dict[str, float] = {}
    """What differs from `sampling` in a reply that reasons first."""


class Manifest(Record):
    format_version: Literal[1] = 1
    name: str
    architecture: str
    fingerprint: str
    """A digest of the weights file. Saved states are valid only for the same fingerprint."""
    vocabulary: PositiveInt
    """The number of real tokens. The head's padding rows are not counted and never sampled."""
    max_context: PositiveInt | None
    """None for a model without attention, which reads any length."""
    chat: ChatSettings
    tensors: dict[str, StoredTensor]
    matrices: dict[str, StoredMatrix]
    programs: dict[str, Program]
    """In order of preference."""
    build: dict[str, JsonValue] = {}
    """The settings and the measured errors of the build, for people to read."""

    @property
    def table_rows(self) -> int:
        """The width of a row of logits: the vocabulary and the padding."""
        return self.tensors["output.weight.scales" if "output.weight" in self.matrices else "output.weight"].shape[0]


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Reads the manifest, and checks that the files it names are whole."""
        folder = Path(folder).expanduser().resolve()
        if not (folder / MANIFEST).is_file():
            raise DeltaportError(
                f"{folder} is not a bundle: it has no {MANIFEST}. Make one with python -m export.build"
            )
        try:
            fields = json.loads((folder / MANIFEST).read_bytes())
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise DeltaportError(f"{folder} has bundle format {version}, which needs a newer deltaport")
            manifest = Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            reason = describe(error) if isinstance(error, ValidationError) else repr(error)
            raise DeltaportError(f"{folder / MANIFEST} is damaged: {reason}") from None
        graphs = [file for program in manifest.programs.values() for file in program.graphs.values()]
        if missing := [file for file in (WEIGHTS, TOKENIZER, *graphs) if not (folder / file).is_file()]:
            raise DeltaportError(f"the bundle {folder} is incomplete: it has no {missing[0]}")
        needed = max((tensor.offset + tensor.nbytes for tensor in manifest.tensors.values()), default=0)
        if (size := (folder / WEIGHTS).stat().st_size) < needed:
            raise DeltaportError(f"{folder / WEIGHTS} is cut short: it has {size:,} of {needed:,} bytes")
        return cls(folder, manifest)

    def tensor(self, name: str) -> np.ndarray:
        """Maps a stored tensor into memory, read-only."""
        stored = self.manifest.tensors[name]
        return np.memmap(self.folder / WEIGHTS, stored.dtype, "r", stored.offset, stored.shape)
