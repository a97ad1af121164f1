"""The checkpoint that a command reads, with its tokenizer."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from torch import Tensor

from export.definition import Definition
from export.families import define
from export.genai.config import require_family, require_stop
from export.hub import download_weights, find_checkpoint
from export.pipeline.layout import Shapes, within
from export.pipeline.settings import Settings
from export.tokenizer import ChatFiles, require_rows
from quantize.corpus import cut_windows, pieces, read_documents
from quantize.errors import TextError
from quantize.records import Chat, Document
from runtime.errors import DeltaportError, explain
from runtime.text.messages import read_messages

_warn_once = lru_cache(1)(logging.getLogger(__name__).warning)
"""Each stage of a build opens the checkpoint again."""


@dataclass(frozen=True)
class Source:
    definition: Definition
    chat: ChatFiles

    @classmethod
    def open(cls, model: str | Path, settings: Settings | None = None) -> Self:
        """With the `settings` of a build, the definition has only the parts that go into the bundle."""
        return cls.preview(model, settings).with_weights(settings)

    @classmethod
    def preview(cls, model: str | Path, settings: Settings | None = None) -> Self:
        """Downloads no weights, and so serves for every refusal that needs none."""
        file = settings.definition if settings else None
        checkpoint = find_checkpoint(model, file, settings.base if settings else None)
        if settings and settings.name:
            checkpoint = replace(checkpoint, name=settings.name)
        if genai := settings and settings.format == "genai":
            require_family(checkpoint.config)
        definition = define(checkpoint, file)
        if settings and "draft" in definition.parts and not _keeps_draft(definition, settings):
            definition.parts.remove("draft")
        chat = ChatFiles.read(checkpoint.folder, checkpoint.config, checkpoint.adapter)
        if genai:
            require_stop(chat)
        elif settings and settings.vision is not False:
            _add_tower(definition, chat, required=bool(settings.vision))
        return cls(definition, chat)

    def with_weights(self, settings: Settings | None) -> Self:
        """Completes `preview(model, settings)`."""
        if (checkpoint := self.definition.checkpoint).downloaded:
            return self
        download_weights(checkpoint)
        return self.preview(checkpoint.place, settings)

    def windows(self, text: str | Path | list[Document], length: int, count: int, least: int | None = None) -> Tensor:
        """The first `count` windows of a file or of documents, as tokens (windows, length).

        A text too short for one gives a single shorter window, if it has `least` tokens.
        """
        length = min(length, self.definition.max_context or length)
        try:
            documents = text if isinstance(text, list) else read_documents(Path(text).expanduser())
        except TextError as error:
            raise DeltaportError(str(error)) from None
        try:
            windows = cut_windows(self._encode(documents), length, count, self._opening(), least)
            require_rows([int(windows.max())], self.chat.vocabulary, self.chat.tokenizer)
        except (TextError, DeltaportError) as error:
            raise DeltaportError(f"{'the built-in text' if isinstance(text, list) else text}: {error}") from None
        return windows

    def _encode(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        for document in documents:
            if isinstance(document, str):
                yield from self._encode_text(document)
                continue
            try:
                yield from self._encode_chat(document)
            except DeltaportError as error:
                raise TextError(f"the chat on line {document.line}: {error}") from None

    def _encode_text(self, text: str) -> Iterable[list[int]]:
        return map(self.chat.tokenizer.encode, pieces(text.strip("\n") + "\n\n")) if text.strip() else ()

    def _encode_chat(self, chat: Chat) -> Iterable[list[int]]:
        if self.chat.has_template:
            return [self.chat.tokenizer.encode_chat(chat, add_generation_prompt=False)]
        return self._encode_text("\n".join(message.content or "" for message in read_messages(chat)))

    def _opening(self) -> list[int]:
        """The tokens that the tokenizer puts before any text. Models that are trained with them fail without."""
        framed = self.chat.tokenizer.text_prompt("a", context=64).tokens
        return framed[: framed.index(self.chat.tokenizer.encode("a")[0])]


def _add_tower(definition: Definition, chat: ChatFiles, required: bool) -> None:
    """Fine-tunes on text often carry a tower that cannot be used. That need not stop their build."""
    try:
        if (tower := definition.find_tower()) is None:
            if required:
                raise DeltaportError("the checkpoint has none")
            return
        tokens = list(tower.vision.tokens)
        if max(tokens) >= chat.vocabulary or not chat.tokenizer.are_special(tokens):
            raise DeltaportError(f"the tokenizer lacks the special tokens {tokens} that config.json names for pictures")
        definition.add_tower(tower)
    except (DeltaportError, ValueError) as error:
        reason = explain(error)
        if required:
            raise DeltaportError(f"cannot keep a vision tower: {reason}") from None
        _warn_once(f"{definition.checkpoint.name} will read no pictures, as its vision tower is unusable: {reason}")


def _keeps_draft(definition: Definition, settings: Settings) -> bool:
    """The draft layer adds speed but no accuracy, so within a fixed size it stays only where it costs little."""
    if settings.format == "genai":
        return False
    if settings.draft is not None or settings.max_size is None:
        return settings.draft is not False
    weights = {name: math.prod(shape) for name, shape in Shapes.of(definition).matrices.items()}
    return 20 * sum(within("draft", weights).values()) <= sum(weights.values())
