"""Calibration and evaluation text: reading it, and cutting it into windows of tokens."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantize.errors import TextError

Messages = list[dict[str, Any]]
Document = str | Messages

TEXTS = Path(__file__).with_name("texts")
LARGEST_FILE, LONGEST_CHAT = 64 * 2**20, 2**20
JSON_LINES = {".jsonl", ".ndjson", ".json"}


def read_documents(path: Path) -> list[Document]:
    """Reads a UTF-8 file: JSON Lines of `text` or `messages` if its suffix says so, else one plain text."""
    if path.stat().st_size > LARGEST_FILE:
        raise TextError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB. Give a part of it")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 (at byte {error.start:,}). Save it as UTF-8") from None
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8")
    if path.suffix.lower() not in JSON_LINES:
        return [text]
    lines = enumerate(text.split("\n"), start=1)
    return [_parse_line(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _parse_line(line: str, place: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "nested too deeply or too long a number")
        raise TextError(f"{place} is not JSON ({reason}). JSON Lines has one whole object on each line") from None
    match record:
        case {"messages": [_, *_] as messages} if all(isinstance(each, dict) and "role" in each for each in messages):
            if len(line) > LONGEST_CHAT:  # unlike a text, a chat cannot be tokenized in pieces
                raise TextError(f"{place} is a chat of more than {LONGEST_CHAT:,} characters, which is the limit")
            return list(messages)
        case {"text": str(text)}:
            return text
    raise TextError(f'{place} needs "text" with a string, or "messages" with a list of roles and contents')


def built_in_calibration() -> list[Document]:
    """Prose, code, chats and other languages, dealt out in turn so that any first part of them is a mixture."""
    kinds = [_read_built_in(path) for path in sorted((TEXTS / "calibration").iterdir())]
    return [document for document in chain.from_iterable(zip_longest(*kinds)) if document]


def built_in_held_out() -> list[Document]:
    """Text that no build calibrates on."""
    return _read_built_in(TEXTS / "held-out.txt")


def _read_built_in(path: Path) -> list[Document]:
    """A built-in plain file holds several documents, parted by lines of `%%`."""
    documents = read_documents(path)
    return list(documents[0].split("\n%%\n")) if isinstance(documents[0], str) else documents


def pieces(text: str, size: int = 2**16) -> Iterator[str]:
    """Cuts a text after line ends, so that a tokenizer need not read more of it than is used."""
    start = 0
    while start < len(text):
        stop = text.rfind("\n", start, start + size) + 1 if start + size < len(text) else 0
        stop = stop or start + size
        yield text[start:stop]
        start = stop


def cut_windows(
    documents: Iterable[list[int]], length: int, count: int, start: Iterable[int] = (), least: int | None = None
) -> Tensor:
    """Joins documents of tokens, and returns their first `count` whole windows, or as many as there are.

    The result is (windows, length), and each window begins with the tokens of `start`. A text that fills no window is
    refused, or returned as one shorter window if it has `least` tokens.
    """
    opening = torch.tensor(list(start), dtype=torch.long)
    body = length - len(opening)
    tokens = torch.tensor(list(islice(chain.from_iterable(documents), body * count)), dtype=torch.long)
    if len(tokens) < (needed := min(least or body, body)):
        raise TextError(f"too little text: it has {len(tokens):,} tokens, and {needed:,} are needed")
    body = min(body, len(tokens))
    windows = tokens[: len(tokens) // body * body].view(-1, body)
    return torch.cat([opening.expand(len(windows), -1), windows], dim=1)
