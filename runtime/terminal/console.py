"""The chat's keyboard and screen. Only answers go to standard output, so a pipe gets nothing else.

What only a terminal needs is imported late, which spares a script a tenth of a second.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TextIO

from runtime.errors import DeltaportError, printable
from runtime.text.parser import Piece


def is_terminal(stream: TextIO) -> bool:
    """Windows says that NUL is one too. But Python opens it as a file, and not as a console."""
    buffer = getattr(stream, "buffer", None)
    return stream.isatty() and not (sys.platform == "win32" and isinstance(getattr(buffer, "raw", buffer), io.FileIO))


def read_lines() -> Iterator[str]:
    """Yields the lines of standard input as they come. Like a saved chat, it may be in any encoding of Unicode."""
    first, rest = sys.stdin.buffer.readline(), ""
    try:
        for text in codecs.iterdecode(chain([first], sys.stdin.buffer), json.detect_encoding(first)):
            *lines, rest = re.split("\r?\n", rest + text)
            yield from lines
    except UnicodeError:
        raise DeltaportError("the input is not Unicode text. Save it, or pipe it, as UTF-8") from None
    yield rest


def read_entries(commands: Iterable[str], history: Path | None = None) -> Iterator[str]:
    """Yields what the user enters until the input ends, and keeps it in `history`. A pipe's lines are not kept."""
    if not is_terminal(sys.stdin):
        yield from read_lines()
        return
    from runtime.terminal.keyboard import typed_entries

    yield from typed_entries(commands, history)


def note(text: str) -> None:
    """Shows a line that is not the model's."""
    _write(text + "\n", sys.stderr, "fg:ansibrightblack")


def show(pieces: Iterable[Piece]) -> None:
    """Streams a reply, with its reasoning set apart. A terminal gets its Markdown rendered."""
    reasoning, screen = False, None
    try:
        for piece in pieces:
            if reasoning != bool(piece.reasoning):
                reasoning = not reasoning
                _write("Thinking: " if reasoning else "\n\n", sys.stderr, "fg:ansibrightblack")
            if reasoning:
                _write(piece.reasoning, sys.stderr, "fg:ansibrightblack italic")
            elif is_terminal(sys.stdout):
                from runtime.terminal.markdown import MarkdownScreen

                screen = screen or MarkdownScreen()
                screen.write(piece.text)
            else:
                _write(piece.text, sys.stdout)
    finally:
        if screen:
            screen.close()
        else:
            _write("\n", sys.stderr if reasoning else sys.stdout)


def _write(text: str, stream: TextIO, style: str = "") -> None:
    if stream.isatty():
        text = printable(text)
    if style and is_terminal(stream):
        from prompt_toolkit import print_formatted_text
        from prompt_toolkit.formatted_text import FormattedText

        print_formatted_text(FormattedText([(style, text)]), end="", file=stream, include_default_pygments_style=False)
    else:
        print(text, end="", file=stream, flush=True)
