"""The checkpoint that a command reads, with its tokenizer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from export.checkpoint import Checkpoint
from export.definition import Definition
from export.families import define
from export.tokenizer import ChatFiles
from quantize.corpus import Document, cut_windows, pieces, read_documents
from quantize.errors import TextError
from runtime.errors import DeltaportError
from runtime.messages import read_messages


@dataclass(frozen=True)
class Source:
    definition: Definition
    chat: ChatFiles

    @classmethod
    def open(cls, model: str | Path) -> Self:
        checkpoint = Checkpoint.open(model)
        return cls(define(checkpoint), ChatFiles.read(checkpoint.folder, checkpoint.config))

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
