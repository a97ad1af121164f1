"""What a model family must say: how its checkpoint's tensors become layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from export.checkpoint import Checkpoint
from export.config import Config
from export.layers import Head, RMSNorm, linear
from runtime.errors import DeltaportError, describe

C = TypeVar("C", bound=Config)
M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under a prefix. On the meta device it reads nothing, and only checks names and shapes."""

    checkpoint: Checkpoint
    device: torch.device
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def at(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.entries

    def __call__(self, name: str, *shape: int, packed: bool = False) -> Tensor:
        """The tensor `name` in float32, which must have `shape`. It is stored in floats, or if `packed` in bytes."""
        name = self.require(name, *shape, packed=packed)
        if self.device.type == "meta":
            return torch.empty(shape, device="meta")
        return self.checkpoint.rows(name).view(shape).to(self.device)

    def require(self, name: str, *shape: int, packed: bool = False) -> str:
        """Checks a tensor without reading it, and returns its name in the checkpoint."""
        name = self.prefix + name
        if (entry := self.checkpoint.entries.get(name)) is None:
            raise DeltaportError(f"the checkpoint lacks the tensor {name}")
        if entry.shape != shape:
            raise DeltaportError(f"tensor {name} has shape {list(entry.shape)}, but config.json implies {list(shape)}")
        if packed and entry.dtype != "U8":
            raise DeltaportError(f"tensor {name} holds {entry.dtype}, but config.json implies packed bytes")
        if not packed and entry.dtype not in {"F64", "F32", "F16", "BF16"}:
            raise DeltaportError(f"tensor {name} is already quantized ({entry.dtype}). Build from the float edition")
        self.used.add(name)
        return name

    def fill(self, module: M) -> M:
        """Gives any PyTorch module the tensors that its `state_dict` names."""
        tensors = {name: self(name, *tensor.shape) for name, tensor in module.state_dict().items()}
        module.load_state_dict(tensors, assign=True)
        return module if self.device.type == "meta" else module.to(self.device)

    def linear(self, name: str, rows: int, columns: int, bias: bool = False) -> nn.Linear:
        return linear(self(f"{name}.weight", rows, columns), self(f"{name}.bias", rows) if bias else None)

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> RMSNorm:
        """`offset` is 1 for checkpoints whose norms multiply by (1 + weight)."""
        return RMSNorm(self(f"{name}.weight", size) + offset, eps)


class Definition(ABC, Generic[C]):
    """A model that is loaded one part at a time: each layer, the head's vectors, and the draft layer if it has one.

    The embedding and the output table are never loaded whole. They are read by rows from the checkpoint.
    """

    config_type: type[C]
    ignored: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """Parts of the names of tensors that the text model does not need."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Checks the config and every tensor's name and shape, without reading any weights."""
        self.checkpoint, self.config = checkpoint, self.parse(checkpoint.config)
        self.architecture = str(checkpoint.config.get("model_type", type(self).__name__))
        self.hidden, self.depth = self.config.hidden_size, self.config.num_hidden_layers
        self.table_rows, self.tied = self.config.vocab_size, self.config.tie_word_embeddings
        self.max_context = self.config.max_position_embeddings

        weights = Weights(checkpoint, torch.device("meta"))
        for table in (self.embedding_name, self.output_name):
            weights(table, self.table_rows, self.hidden)
        for part in self.parts:
            self._assemble(part, weights)
        explained = weights.used | {"lm_head.weight"}  # some checkpoints store a tied table twice
        if extra := [n for n in checkpoint.entries if n not in explained and not any(i in n for i in self.ignored)]:
            raise DeltaportError(f"{self.architecture} has no use for {len(extra)} tensor(s), such as {extra[0]}")

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> C:
        if "quantization_config" in fields and "quantization_config" not in cls.config_type.model_fields:
            raise DeltaportError(
                "the checkpoint is already quantized (quantization_config). Build from its BF16 edition"
            )
        try:
            return cls.config_type.model_validate(fields)
        except ValidationError as error:
            reason = describe(error).replace("Extra inputs are not permitted", "unknown option")
            raise DeltaportError(f"config.json is not supported: {reason}") from None

    @abstractmethod
    def layer(self, index: int, weights: Weights) -> nn.Module:
        """A module that maps (x, step) to the next x, with x of shape (tokens, hidden)."""

    @abstractmethod
    def head(self, weights: Weights) -> Head: ...

    def draft(self, weights: Weights) -> nn.Module | None:
        """The checkpoint's multi-token prediction layer."""
        return None

    @property
    def embedding_name(self) -> str:
        return "model.embed_tokens.weight"

    @property
    def output_name(self) -> str:
        return self.embedding_name if self.tied else "lm_head.weight"

    @cached_property
    def parts(self) -> list[str]:
        has_draft = self.draft(Weights(self.checkpoint, torch.device("meta"))) is not None
        return [f"layers.{index}" for index in range(self.depth)] + ["head"] + ["draft"] * has_draft

    def load(self, part: str, device: str | torch.device = "cpu") -> Any:
        """One of `parts` as a module, in float32."""
        return self._assemble(part, Weights(self.checkpoint, torch.device(device))).requires_grad_(False).eval()

    def embed(self, token_ids: Tensor) -> Tensor:
        """The first layer's input, (tokens, hidden)."""
        return self.checkpoint.rows(self.embedding_name, token_ids) * self._embedding_scale

    @cached_property
    def _embedding_scale(self) -> Tensor:
        return self.load("head").embedding_scale

    def _assemble(self, part: str, weights: Weights) -> nn.Module:
        kind, _, index = part.partition(".")
        if kind == "head":
            head = self.head(weights)
            head.tied = self.tied
            return head
        module = self.layer(int(index), weights) if kind == "layers" else self.draft(weights)
        assert module is not None
        return module
