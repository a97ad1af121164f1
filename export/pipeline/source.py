"""The checkpoint that a command reads, with its tokenizer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from export.definition import Definition
from export.families import define
from export.hub import find_checkpoint
from export.pipeline.layout import Shapes, within
from export.pipeline.settings import Settings
from export.tokenizer import ChatFiles
from quantize.corpus import Document, cut_windows, pieces, read_documents
from quantize.errors import TextError
from runtime.errors import DeltaportError
from runtime.text.messages import read_messages


@dataclass(frozen=True)
class Source:
    definition: Definition
    chat: ChatFiles

    @classmethod
    def open(cls, model: str | Path, settings: Settings | None = None) -> Self:
        """With the `settings` of a build, the definition has only the parts that go into the bundle."""
        file = settings.definition if settings else None
        checkpoint = find_checkpoint(model, file)
        definition = define(checkpoint, file)
        if settings and "draft" in definition.parts and not _keeps_draft(definition, settings):
            definition.parts.remove("draft")
        return cls(definition, ChatFiles.read(checkpoint.folder, checkpoint.config))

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
            return cut_windows(self._encode(documents), length, count, self._opening(), least)
        except (TextError, DeltaportError) as error:
            raise DeltaportError(f"{'the built-in text' if isinstance(text, list) else text}: {error}") from None

    def _encode(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        tokenizer = self.chat.tokenizer
        for document in documents:
            if not isinstance(document, str):
                if self.chat.has_template:
                    yield tokenizer.encode_chat(document, add_generation_prompt=False)
                    continue
                document = "\n".join(message.content or "" for message in read_messages(document))
            if document.strip():
                yield from map(tokenizer.encode, pieces(document.strip("\n") + "\n\n"))

    def _opening(self) -> list[int]:
        """The tokens that the tokenizer puts before any text. Models that are trained with them fail without."""
        framed = self.chat.tokenizer.text_prompt("a", context=64).tokens
        return framed[: framed.index(self.chat.tokenizer.encode("a")[0])]


def _keeps_draft(definition: Definition, settings: Settings) -> bool:
    """The draft layer adds speed but no accuracy, so within a fixed size it stays only where it costs little."""
    if settings.draft is not None or settings.max_size is None:
        return settings.draft is not False
    weights = {name: math.prod(shape) for name, shape in Shapes.of(definition).matrices.items()}
    return 20 * sum(within("draft", weights).values()) <= sum(weights.values())
