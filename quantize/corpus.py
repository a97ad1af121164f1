"""Calibration and evaluation text: reading it, and cutting it into windows of tokens."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from quantize.errors import TextError
from quantize.records import Document, read_records

TEXTS = Path(__file__).with_name("texts")
LARGEST_FILE = 64 * 2**20
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
SIGNATURES = {
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"%PDF-": "a PDF file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def read_documents(path: Path) -> list[Document]:
    """Reads the records of a data set if the file's suffix says JSON, and else one plain text."""
    text = _read_text(path)
    return list(read_records(text, path)) if path.suffix.lower() in JSON_SUFFIXES else [text]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise TextError(str(error)) from None
    for signature, kind in SIGNATURES.items():
        if content.startswith(signature):
            raise TextError(f"{path} is {kind}. Give its contents as plain text or JSON Lines")
    if len(content) > LARGEST_FILE:
        raise TextError(f"{path} is larger than the limit of {LARGEST_FILE >> 20} MiB. Give a part of it")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 or UTF-16 (at byte {error.start:,}). Save it as UTF-8") from None
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is not text")
    return re.sub(r"\r\n?", "\n", text)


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
