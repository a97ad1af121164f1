"""The manifest: where each tensor lies, and which graphs make up the program for each provider."""

import math
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt, field_validator, model_validator

from runtime.bundle.ports import Cache, Next, Port, State, Weight
from runtime.bundle.record import Record
from runtime.bundle.vision import Vision

FORMAT_VERSION = 2
MANIFEST, WEIGHTS, SELF_TEST = "manifest.json", "weights.bin", "selftest.json"
TOKENIZER, TEMPLATE = "tokenizer.json", "chat_template.jinja"
ALIGNMENT = 64
"""Every tensor starts at a multiple of this many bytes."""

Provider = Literal["dml", "webgpu", "cpu"]
Role = Literal[
    "body", "deep", "commit", "reset", "move", "head", "draft", "guess", "shortlist", "sieve", "embed", "advance",
    "resize", "transfer", "anchor", "numbers", "patch", "project", "mix", "merge"
]  # fmt: skip
FileName = Annotated[str, Field(pattern=r"^[a-z0-9_-]+\.[a-z0-9]+(\.gz)?$")]


class StoredTensor(Record):
    """Where a little-endian, row-major tensor lies in the weights file."""

    dtype: Literal["float32", "float16", "int32", "uint8"]
    shape: tuple[PositiveInt, ...]
    offset: NonNegativeInt

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def rows(self, first: int, count: int) -> Self:
        offset = self.offset + first * self.nbytes // self.shape[0]
        return self.model_copy(update={"shape": (count, *self.shape[1:]), "offset": offset})


class StoredMatrix(Record):
    """A quantized matrix NAME of shape (..., rows, columns), whose values are (code - zero) * scale.

    Columns are padded to whole blocks, and codes are packed from the low bits up, as `MatMulNBits` reads them:
    NAME.codes is uint8 (..., rows, blocks, block * bits / 8), NAME.scales is float16 (..., rows, blocks), and
    NAME.zeros is uint8 (..., rows, ceil(blocks * bits / 8)). Without NAME.zeros, every zero is 2 ** (bits - 1).
    """

    bits: Literal[2, 4, 8]
    block: Literal[16, 32, 64, 128, 256]


class Graph(Record):
    role: Role
    width: PositiveInt | None = None
    """The only number of tokens that it serves, or None for any."""
    file: FileName


class Program(Record):
    """The graphs that run the model on one provider."""

    provider: Provider
    onnxruntime: tuple[NonNegativeInt, ...] = ()
    """The oldest version of ONNX Runtime that has all its operators."""
    padded: bool
    """Whether each call is padded to one of `widths`. If not, a call reads any number of tokens up to the only one."""
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    speculates: bool
    """Whether a call of up to `VERIFY_WIDTH` tokens can be partly taken back."""
    vendor_kernels: bool = True
    """Whether a GPU's driver may replace the provider's shaders with its own."""
    fingerprint: str
    """A digest of all that shapes its states. A saved state is valid only for the same one."""
    graphs: tuple[Graph, ...]
    ports: dict[str, Port]

    @property
    def states(self) -> dict[str, State]:
        return {name: port for name, port in self.ports.items() if isinstance(port, State)}

    @property
    def caches(self) -> dict[str, Cache]:
        return {name: port for name, port in self.ports.items() if isinstance(port, Cache)}

    @property
    def attends_whole_caches(self) -> bool:
        """Whether attention over a prompt reads every row, and masks those that are not in use."""
        return self.padded and "slots" in self.ports and "seen" not in self.ports

    def graph(self, role: Role, width: int = 1) -> Graph | None:
        return next((graph for graph in self.graphs if graph.role == role and graph.width in (width, None)), None)


class ChatSettings(Record):
    stop_tokens: tuple[NonNegativeInt, ...] = ()
    special_tokens: dict[str, str] = {}
    """Variables of the chat template, such as `bos_token`."""
    sampling: dict[str, float] = {}
    """Defaults for the fields of `Sampling`."""
    thinking_sampling: dict[str, float] = {}
    """What differs from `sampling` in a reply that reasons first."""


class Manifest(Record):
    format_version: Literal[1, 2] = 2
    """As the bundle was written. One of format 1 is read through `format1.migrate`."""
    name: str
    architecture: str
    vocabulary: PositiveInt
    """The number of real tokens. The head's padding rows are not counted and never sampled."""
    max_context: PositiveInt | None
    """None for a model without attention, which reads any length."""
    chat: ChatSettings
    vision: Vision | None = None
    files: dict[FileName, str]
    """The SHA-256 digest of every other file."""
    tensors: dict[str, StoredTensor]
    matrices: dict[str, StoredMatrix]
    programs: dict[str, Program]
    """For each provider in order of preference."""
    build: dict[str, JsonValue] = Field(default_factory=dict)
    """The settings and the measured errors of the build, for people to read."""

    @field_validator("programs", mode="before")
    @classmethod
    def _skip_unknown_providers(cls, programs: Any) -> Any:
        """Their programs come from a later version, and may have any fields."""

        def unknown(program: Any) -> bool:
            return isinstance(program, dict) and program.get("provider") not in (None, *get_args(Provider))

        return {name: p for name, p in programs.items() if not unknown(p)} if isinstance(programs, dict) else programs

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, program in self.programs.items():
            ports = program.ports.values()
            missing = {graph.file for graph in program.graphs} - self.files.keys()
            missing |= {port.tensor for port in ports if isinstance(port, Weight)} - self.tensors.keys()
            missing |= {port.of for port in ports if isinstance(port, Next)} - program.ports.keys()
            if missing:
                raise ValueError(f"the program {name} refers to {min(missing)}, which is not listed")
        return self

    def plainest(self, provider: Provider) -> Program:
        """A provider's last program, which is float32 throughout."""
        return [program for program in self.programs.values() if program.provider == provider][-1]

    @property
    def weights_bytes(self) -> int:
        return max((tensor.offset + tensor.nbytes for tensor in self.tensors.values()), default=0)

    @property
    def table_rows(self) -> int:
        """The width of a row of logits: the vocabulary and the padding."""
        return self.tensors["output.weight.scales" if "output.weight" in self.matrices else "output.weight"].shape[0]
