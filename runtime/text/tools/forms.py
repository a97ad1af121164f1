"""The forms in which model families write tool calls: a pair of tags, and a body between them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from runtime.text.cursor import Cursor, Wait
from runtime.text.messages import ToolCall
from runtime.text.tools.elements import CALL, END_CALL, read_elements
from runtime.text.tools.objects import read_objects
from runtime.text.tools.schema import Toolbox

Body = Callable[[Cursor, Toolbox], Wait[list[ToolCall | str]]]
"""Reads calls, and gives the text of each that does not fit a tool. Raises ValueError where the syntax breaks."""


@dataclass(frozen=True)
class Form:
    name: str
    opening: str
    closing: str
    """Without one, calls are the whole answer, or follow the opening tag and end the turn."""
    bodies: tuple[Body, ...]
    """The template's own comes first. Models slip into the other that their family has used."""
    layout: tuple[str, str, str]
    """What the template writes after the opening tag, between two calls, and before the closing tag."""
    arguments: str = "arguments"
    """Their key in a JSON object."""

    def read(self, cursor: Cursor, tools: Toolbox, first: bool) -> Wait[list[ToolCall | str]]:
        """The calls that start here, if any. Either tag may be missing, but not both: prose can show a body."""
        opened = bool((yield from cursor.take(self.opening))) or (first and not self.closing)
        if opened:
            yield from cursor.take_space()
        elif not self.closing:
            return []
        with suppress(ValueError):
            for body in self.bodies:
                if calls := (yield from body(cursor, tools)):
                    return calls if (yield from self._close(cursor, opened)) else []
        return []

    def _close(self, cursor: Cursor, opened: bool) -> Wait[bool]:
        yield from cursor.take_space()
        if (yield from cursor.take(self.closing)):
            return True
        return opened and bool((yield from cursor.ends_turn()) or (yield from cursor.peek(self.opening)))


_EACH_TAGGED = ("\n", f"\n{END_CALL}\n{CALL}\n", "\n")
FORMS = (
    Form("Qwen's XML", CALL, END_CALL, (read_elements, read_objects), _EACH_TAGGED),
    Form("Qwen's JSON", CALL, END_CALL, (read_objects, read_elements), _EACH_TAGGED),
    Form("Llama 3's", "<|python_tag|>", "", (read_objects,), ("", "; ", ""), "parameters"),
    Form("Nemotron's", "<TOOLCALL>", "</TOOLCALL>", (read_objects,), ("[", ", ", "]")),
    Form("MiniMax's", "<tool_calls>", "</tool_calls>", (read_objects,), ("\n", "\n", "\n")),
)
