"""Reads a call that is written as XML-like elements, as Qwen3.5 and Nemotron 3 do.

    <function=get_weather>
    <parameter=city>
    Paris
    </parameter>
    </function>

Nothing in a value is escaped. So a tag is markup only where the layout and what follows it say so.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from runtime.text.cursor import Cursor, Wait
from runtime.text.messages import ToolCall
from runtime.text.tools.literals import unique
from runtime.text.tools.schema import CustomSignature, Toolbox

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
LAST_BREAK = re.compile(r"\n[ \t]*+\Z")


def read_elements(cursor: Cursor, tools: Toolbox) -> Wait[list[ToolCall | str]]:
    start = cursor.at
    if not (name := (yield from _take_tag(cursor, FUNCTION, tools))):
        return []
    tool = tools.get(name)
    may_end_turn = isinstance(tool, CustomSignature) and tool.held
    parameters = _Parameters(cursor, tool.declared if tool else (), may_end_turn)
    texts = yield from parameters.read()
    if tool and not parameters.ambiguous:
        with suppress(ValueError):
            return [tool.call_with_texts(dict(texts) if tool.held else unique(texts))]
    return [cursor.since(start)]


class _Parameters:
    def __init__(self, cursor: Cursor, declared: Collection[str], may_end_turn: bool) -> None:
        """With `may_end_turn`, the end of the turn stands for all the closing tags after a value."""
        self._cursor, self._declared, self._may_end_turn = cursor, declared, may_end_turn
        self._missing = set(declared)
        self._maybe_opened: set[str] = set()
        """Names whose tags were taken for text, but may have followed a value that was not closed."""
        self._stray = False
        """A tag with a line to itself was taken for text."""

    @property
    def ambiguous(self) -> bool:
        return self._stray or bool(self._maybe_opened & self._missing)

    def read(self) -> Wait[list[tuple[str, str]]]:
        cursor, texts = self._cursor, []
        yield from cursor.take_space()
        while key := (yield from _take_tag(cursor, PARAMETER, self._declared)):
            self._missing.discard(key)
            texts.append((key, (yield from self._take_value())))
        closed = (yield from cursor.take(END_FUNCTION)) or (yield from cursor.peek(END_CALL))
        if not (closed or (yield from self._ends_with_turn())):
            raise ValueError("there is text outside the parameters")
        return texts

    def _take_value(self) -> Wait[str]:
        """Stops at the tag that follows the parameter."""
        cursor = self._cursor
        inline = not (yield from cursor.take("\n"))
        start = cursor.at
        while (yield from cursor.seek("<")):
            end, starts_line = cursor.at, cursor.starts_line
            closed = bool((yield from cursor.take(END_PARAMETER)))
            apart = "\n" in (yield from cursor.take_space()) or starts_line or inline
            following = cursor.at
            if key := (yield from _take_tag(cursor, PARAMETER, self._declared)):
                ends = (closed and apart) or (yield from self._opens(key, starts_line, inline, empty=end == start))
            else:
                ends = (closed or starts_line) and (yield from _ends_call(cursor, closed, closed and apart))
            if ends:
                cursor.at = end
                text = LAST_BREAK.sub("", cursor.since(start))
                cursor.at = following
                return text
            if cursor.at == end and not (yield from _take_example(cursor)):
                break
        if (yield from self._ends_with_turn()) and f"\n{END_PARAMETER}" not in cursor.since(start):
            return cursor.since(start)
        raise ValueError("a value is not closed")

    def _ends_with_turn(self) -> Wait[bool]:
        return self._may_end_turn and (yield from self._cursor.ends_turn())

    def _opens(self, key: str, starts_line: bool, inline: bool, empty: bool) -> Wait[bool]:
        """Whether the tag just taken opens the next parameter, although the last one was not closed."""
        ends_line = (yield from self._cursor.peek(f"\n{END_PARAMETER}", "\n")) == "\n"
        if starts_line and (ends_line or inline):
            if key in self._missing:
                return True
            self._stray = True
        elif (starts_line and not empty) or ends_line or inline:
            self._maybe_opened.add(key)
        return False


def _take_tag(cursor: Cursor, start: str, known: Collection[str] = ()) -> Wait[str]:
    """Returns the name in a tag such as <parameter=city>, or ""."""
    before = cursor.at
    if (yield from cursor.take(start)):
        name = yield from cursor.take_while(lambda character: character not in "<>\n")
        if (yield from cursor.take(">")) and (name := name if name in known else name.strip(" \"'")):
            return name
    cursor.at = before
    return ""


def _ends_call(cursor: Cursor, closed: bool, apart: bool) -> Wait[bool]:
    """Whether the call's closing tags stand here, and are not part of a value that goes on."""
    start = cursor.at
    if not ((yield from cursor.take(END_FUNCTION)) or (closed and (yield from cursor.peek(END_CALL)))):
        return False
    yield from cursor.take_space()
    wrapped = (yield from cursor.take(END_CALL)) or (yield from cursor.peek(CALL))
    apart = apart or "\n" in cursor.since(start)
    yield from cursor.take_space()
    if (yield from cursor.ends_turn()):
        return True
    if not (wrapped and apart):
        return False
    if cursor.fence:  # Within reasoning this is a draft, and what follows must not wait for it.
        return True
    while (yield from cursor.seek(END_PARAMETER, CALL, FUNCTION)) == END_PARAMETER:
        if cursor.starts_line:
            return False
        yield from cursor.take(END_PARAMETER)
    return True


def _take_example(cursor: Cursor) -> Wait[bool]:
    """Moves on: past a whole call that a value quotes on lines of its own, or else by one character."""
    if not (cursor.starts_line and (yield from _take_tag(cursor, FUNCTION))):
        return bool((yield from cursor.take_one()))
    if (yield from cursor.peek(f"\n{PARAMETER}", f"\n{END_FUNCTION}")):
        yield from cursor.take((yield from cursor.seek(f"\n{END_FUNCTION}")))
    return True
