"""What a model family must say: how its checkpoint's tensors become layers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from export.checkpoint import HEAD, Checkpoint, same
from export.config import AttentionConfig, Config
from export.layers import Head, RMSNorm, linear
from export.tower import Tower
from runtime.bundle.vision import TOWER
from runtime.errors import DeltaportError, explain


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

    def redundant(self, name: str, *implied: Tensor, atol: float = 1e-7) -> None:
        """If the checkpoint stores `name`, it must be one of the tensors `implied`, up to rounding in 16 bits."""
        if name not in self:
            return
        stored = self(name, *implied[0].shape)
        if not stored.is_meta and not any(stored.allclose(each.to(stored), 0.01, atol) for each in implied):
            raise DeltaportError(f"tensor {self.prefix}{name} differs from what config.json implies")

    def fill[M: nn.Module](self, module: M) -> M:
        """Gives any PyTorch module the tensors that its `state_dict` names."""
        tensors = {name: self(name, *tensor.shape) for name, tensor in module.state_dict().items()}
        module.load_state_dict(tensors, assign=True)
        return module if self.device.type == "meta" else module.to(self.device)

    def linear(self, name: str, rows: int, columns: int, bias: bool = False) -> nn.Linear:
        return linear(self(f"{name}.weight", rows, columns), self(f"{name}.bias", rows) if bias else None)

    def norm(self, name: str, size: int, eps: float, offset: float = 0.0) -> RMSNorm:
        """`offset` is 1 for checkpoints whose norms multiply by (1 + weight)."""
        return RMSNorm(self(f"{name}.weight", size) + offset, eps)


class Definition[C: Config](ABC):
    """A model that is loaded one part at a time: each layer, the head's vectors, any draft layer, any tower's parts.

    The embedding and the output table are never loaded whole. They are read by rows from the checkpoint.
    """

    config_type: type[C]
    ignored: ClassVar[tuple[str, ...]] = ("v_head.summary.",)
    """Parts of the names of tensors that cannot affect the text model's logits, such as TRL's value head."""

    tower: Tower | None = None
    """The vision tower, once it has been added."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Checks the config and every tensor's name and shape, and reads only those that it will skip."""
        self.checkpoint, self.config = checkpoint, self.parse(checkpoint.config)
        self.architecture = str(checkpoint.config.get("model_type", type(self).__name__))
        self.hidden, self.depth = self.config.hidden_size, self.config.num_hidden_layers
        self.table_rows, self.max_context = self.config.vocab_size, self.config.max_context
        self._mend_prefix()

        weights = self._check_tables()
        self._check_frequencies(weights)
        for part in self.parts:
            self._assemble(part, weights)
        unread = (name for name in self.checkpoint.entries if name not in weights.used)
        if extra := [name for name in unread if not any(part in name for part in self.ignored)]:
            raise DeltaportError(f"{self.architecture} has no use for {len(extra)} tensor(s), such as {extra[0]}")

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> C:
        if fields.get("quantization_config") and "quantization_config" not in cls.config_type.model_fields:
            raise DeltaportError(
                "the checkpoint is already quantized (quantization_config). Build from its BF16 edition"
            )
        try:
            return cls.config_type.model_validate(fields)
        except ValidationError as error:
            reason = explain(error).replace("Extra inputs are not permitted", "unknown option")
            raise DeltaportError(f"config.json is not supported: {reason}") from None

    @abstractmethod
    def layer(self, index: int, weights: Weights) -> nn.Module:
        """A module that maps (x, step) to the next x, with x of shape (tokens, hidden)."""

    @abstractmethod
    def head(self, weights: Weights) -> Head: ...

    def draft(self, weights: Weights) -> nn.Module | None:
        """The checkpoint's multi-token prediction layer."""
        return None

    def find_tower(self) -> Tower | None:
        """The checkpoint's vision tower, whose tensors must be among the `ignored`."""
        return None

    def add_tower(self, tower: Tower) -> None:
        for part in tower.parts:
            tower.assemble(part, Weights(self.checkpoint, torch.device("meta")))
        self.tower = tower
        self.parts += tower.parts

    @property
    def embedding_name(self) -> str:
        return "model.embed_tokens.weight"

    @property
    def output_name(self) -> str:
        return self.embedding_name if self.tied else HEAD

    @cached_property
    def parts(self) -> list[str]:
        has_draft = self.draft(Weights(self.checkpoint, torch.device("meta"))) is not None
        return [f"layers.{index}" for index in range(self.depth)] + ["head"] + ["draft"] * has_draft

    @property
    def text_parts(self) -> list[str]:
        return [part for part in self.parts if not part.startswith(TOWER)]

    def load(self, part: str, device: str | torch.device = "cpu") -> Any:
        """One of `parts` as a module, in float32."""
        return self._assemble(part, Weights(self.checkpoint, torch.device(device))).requires_grad_(False).eval()

    def embed(self, token_ids: Tensor) -> Tensor:
        """The first layer's input, (tokens, hidden)."""
        return self.checkpoint.rows(self.embedding_name, token_ids) * self._embedding_scale

    @cached_property
    def _embedding_scale(self) -> Tensor:
        return self.load("head").embedding_scale

    def _mend_prefix(self) -> None:
        """A training module around the model adds a `model.` to each name, and saving it without its head drops one."""
        entries = self.checkpoint.entries
        if self.embedding_name in entries:
            return
        if any(name.startswith(("model.model.", "model.backbone.")) for name in entries):
            entries = {name.removeprefix("model."): entry for name, entry in entries.items()}
        elif self.embedding_name.startswith("model.") and not any(name.startswith("model.") for name in entries):
            entries = {name if name == HEAD else f"model.{name}": entry for name, entry in entries.items()}
        self.checkpoint = replace(self.checkpoint, entries=entries)

    def _check_tables(self) -> Weights:
        """As in transformers, a tied table may be stored under either name, and two that differ are not tied."""
        self.tied = False
        tables, entries = (self.embedding_name, self.output_name), self.checkpoint.entries
        stored = [entries[name] for name in tables if name in entries]
        if self.config.tie_word_embeddings and len(stored) == 1:
            self.checkpoint = replace(self.checkpoint, entries=entries | dict.fromkeys(tables, stored[0]))
        weights = Weights(self.checkpoint, torch.device("meta"))
        for table in tables:
            weights(table, self.table_rows, self.hidden)
        if self.config.tie_word_embeddings:
            self.tied = not self.checkpoint.downloaded or same(stored[0], stored[-1])
        return weights

    def _check_frequencies(self, weights: Weights) -> None:
        """Older checkpoints store the rotary frequencies, before or after their scaling."""
        if isinstance(c := self.config, AttentionConfig):
            weights = replace(weights, device=torch.device("cpu")) if self.checkpoint.downloaded else weights
            for name in self.checkpoint.entries:
                if name.endswith("rotary_emb.inv_freq") and not any(part in name for part in self.ignored):
                    weights.redundant(name, c.frequencies, c.rope_parameters.unscaled(c.head_size))

    def _assemble(self, part: str, weights: Weights) -> nn.Module:
        if self.tower and part.startswith(TOWER):
            return self.tower.assemble(part, weights)
        kind, _, index = part.partition(".")
        if kind == "head":
            head = self.head(weights)
            head.tied = self.tied
            return head
        module = self.layer(int(index), weights) if kind == "layers" else self.draft(weights)
        assert module is not None
        return module
