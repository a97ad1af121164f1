"""A PEFT LoRA adapter over its base checkpoint. Each tensor is merged as it is read."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import ConfigDict, NonNegativeInt, ValidationError, model_validator
from torch import Tensor

from export.checkpoint import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    HEAD,
    Checkpoint,
    Entry,
    name_of,
    read_header,
    read_json,
    unwrapped,
)
from runtime.bundle import Record
from runtime.errors import DeltaportError, explain

_FACTORS = re.compile(r"(.+)\.(lora_A\.weight|lora_embedding_A)")
_TOKENS = ".token_adapter.trainable_tokens_delta"


class Adapter(Record):
    """adapter_config.json. An option that is in use and that no field explains is refused."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    idle: ClassVar[frozenset[str]] = frozenset(
        {
            *("auto_mapping", "inference_mode", "peft_version", "task_type", "runtime_config", "lora_dropout"),
            *("megatron_core", "qalora_group_size", "eva_config"),
            # What these choose shows in the names and the shapes of the tensors.
            *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
            *("bias", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"),
        }
    )

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_rest(cls, fields: dict[str, Any]) -> dict[str, Any]:
        others = [key for key, value in fields.items() if value and key not in {*cls.idle, *cls.model_fields}]
        if (kind := fields.get("peft_type")) != "LORA":
            others = [f"peft_type {kind}"]
        if (start := fields.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
            others.append(f"init_lora_weights {start}")  # it changes the base's weights too
        if others:
            raise ValueError(f"cannot merge an adapter with {', '.join(others)}. Merge it with merge_and_unload")
        return fields

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_json(folder / ADAPTER_CONFIG))
        except ValidationError as error:
            raise DeltaportError(f"{folder / ADAPTER_CONFIG}: {explain(error)}") from None

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matching = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens(self, module: str) -> list[int]:
        if not isinstance(indices := self.trainable_token_indices or [], dict):
            return indices
        return next((tokens for name, tokens in indices.items() if module.endswith(name)), [])

    def is_own_copy(self, name: str) -> bool:
        """Such a table is no longer tied to the other."""
        return name.removesuffix(".weight").endswith(tuple(self.modules_to_save or ()))


@dataclass(frozen=True)
class LowRank(Entry):
    """The stored tensor plus scale * B A, or plus its transpose for a table that is looked up."""

    a: Entry
    b: Entry
    scale: float
    transposed: bool

    def rows(self, which: slice | Tensor) -> Tensor:
        a, b = self.a.rows(slice(None)), self.b.rows(slice(None))
        left, right = (a.T, b.T) if self.transposed else (b, a)
        return super().rows(which).addmm_(left[which], right, alpha=self.scale)


@dataclass(frozen=True)
class NewTokens(Entry):
    """The stored table, with other rows for some tokens."""

    tokens: tuple[int, ...]
    trained: Entry

    def rows(self, which: slice | Tensor) -> Tensor:
        places = torch.full(self.shape[:1], -1)
        places[list(self.tokens)] = torch.arange(len(self.tokens))
        rows, places = super().rows(which), places[which]
        rows[places >= 0] = self.trained.rows(places[places >= 0])
        return rows


def merged(base: Checkpoint, folder: Path, adapter: Adapter) -> Checkpoint:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise DeltaportError(f"{folder} has no {ADAPTER_WEIGHTS}. A pickled adapter could run code: convert it first")
    tensors = {unwrapped(name): entry for name, entry in read_header(folder / ADAPTER_WEIGHTS).items()}
    merge = _Merge(base, adapter, tensors)
    merge.replace_tensors(own_copies=False)
    merge.replace_tokens()
    merge.tie_head()
    merge.replace_tensors(own_copies=True)
    merge.add_products()
    if tensors:
        raise DeltaportError(f"cannot merge the adapter's tensor {min(tensors)}")
    rows, config = {"vocab_size": merge.entries[merge.embedding].shape[0]}, base.config
    config = config | ({"text_config": config["text_config"] | rows} if config.get("text_config") else rows)
    return replace(base, name=name_of(folder), config=config, entries=merge.entries, adapter=folder)


class _Merge:
    """Each step takes the tensors that it understands out of `tensors`."""

    def __init__(self, base: Checkpoint, adapter: Adapter, tensors: dict[str, Entry]) -> None:
        self.base, self.adapter, self.tensors, self.entries = base, adapter, tensors, dict(base.entries)
        # An adapter may have been trained on the text model alone, and its base stored with the vision tower.
        self._names = {_as_text(name): name for name in (*base.entries, HEAD)}
        tables = (name for name in base.entries if name.endswith(("embed_tokens.weight", ".embeddings.weight")))
        self.embedding = next(tables, HEAD)

    def replace_tensors(self, own_copies: bool) -> None:
        for name in [name for name in self.tensors if ".lora_" not in name and not name.endswith(_TOKENS)]:
            plain = re.sub(r"\.(token_adapter|base_layer|original_module|modules_to_save)(?=\.)", "", name)
            if (self.adapter.is_own_copy(plain) and ".original_module." not in name) == own_copies:
                self.entries[self._stored(plain)] = self.tensors.pop(name)

    def replace_tokens(self) -> None:
        for name in [name for name in self.tensors if name.endswith(_TOKENS)]:
            module, trained = name.removesuffix(_TOKENS), self.tensors.pop(name)
            tokens = tuple(self.adapter.tokens(module))
            table = self.entries.get(target := self._stored(f"{module}.weight"))
            if not table or trained.shape != (len(tokens), table.shape[1]) or max(tokens) >= table.shape[0]:
                raise DeltaportError(f"the adapter's {name} does not fit trainable_token_indices and the base")
            self.entries[target] = NewTokens(**vars(table), tokens=tokens, trained=trained)

    def tie_head(self) -> None:
        """What the adapter adds to one of two tied tables leaves the other alone."""
        levels = self.base.config, self.base.config.get("text_config") or {}
        changed = self.entries[self.embedding] != self.base.entries[self.embedding]
        if HEAD not in self.entries or (changed and any(level.get("tie_word_embeddings") for level in levels)):
            self.entries[HEAD] = self.entries[self.embedding]

    def add_products(self) -> None:
        for found in filter(None, list(map(_FACTORS.fullmatch, self.tensors))):
            module, transposed = found[1], "embedding" in found[2]
            a, b = self.tensors.pop(found[0]), self.tensors.pop(f"{module}.{found[2].replace('A', 'B')}", None)
            stored = self.entries[target := self._stored(f"{module}.weight")]
            if type(stored) is not Entry or len(stored.shape) != 2:
                raise DeltaportError(f"cannot merge the adapter's {module}, which is no plain matrix")
            (rows, columns), rank = stored.shape[::-1] if transposed else stored.shape, a.shape[0]
            if b is None or (a.shape, b.shape) != ((rank, columns), (rows, rank)):
                raise DeltaportError(f"the adapter's {module} does not fit {self.base.name}. --base names another base")
            scale = self.adapter.scale(module, rank)
            self.entries[target] = LowRank(**vars(stored), a=a, b=b, scale=scale, transposed=transposed)

    def _stored(self, name: str) -> str:
        if _as_text(name) not in self._names:
            raise DeltaportError(f"the adapter changes {name}, which {self.base.name} lacks. --base names another base")
        return self._names[_as_text(name)]


def _as_text(name: str) -> str:
    return name.replace("language_model.", "")
