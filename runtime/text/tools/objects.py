"""Reads calls that are written as JSON objects, one after another or in a list.

{"name": "get_weather", "arguments": {"city": "Paris"}}
"""

from runtime.text.cursor import Cursor, Wait
from runtime.text.messages import ToolCall
from runtime.text.tools.literals import read_literal
from runtime.text.tools.schema import Toolbox

LABELS = ("type", "id")
KEYS = ("name", "arguments", "parameters", *LABELS)
QUOTES = ('"', "'")


def read_objects(cursor: Cursor, tools: Toolbox) -> Wait[list[ToolCall | str]]:
    if listed := (yield from cursor.take("[")):
        yield from cursor.take_space()
    calls: list[ToolCall | str] = []
    while (yield from cursor.peek("{")):
        text = yield from _take_object(cursor)
        try:
            calls.append(_call(text, tools))
        except ValueError:
            calls.append(text)
        yield from cursor.take_while(lambda character: character.isspace() or character in ",;")
    if listed:
        yield from cursor.take("]")
    return calls


def _take_object(cursor: Cursor) -> Wait[str]:
    """Gives up at the first key of any other object, so that an answer in JSON is not held back."""
    start = cursor.at
    yield from cursor.take("{")
    yield from cursor.take_space()
    if not (yield from cursor.peek(*(quote + key + quote for quote in QUOTES for key in KEYS))):
        raise ValueError("the object is no call")
    depth = 1
    while depth:
        character = yield from cursor.take_one(lambda character: character not in "<`")
        if not character:
            raise ValueError("the object is not closed")
        if character in QUOTES:
            while (inner := (yield from cursor.take_one())) not in (character, ""):
                if inner == "\\":
                    yield from cursor.take_one()
        depth += (character == "{") - (character == "}")
    return cursor.since(start)


def _call(text: str, tools: Toolbox) -> ToolCall:
    fields = read_literal(text, repeats=any(tool.held for tool in tools.values()))
    assert isinstance(fields, dict)
    name = fields.pop("name", None)
    arguments = fields.pop("arguments" if "arguments" in fields else "parameters", None)
    if isinstance(arguments, str):
        arguments = read_literal(arguments or "{}")
    if (
        not isinstance(name, str)
        or name not in tools
        or fields.keys() - LABELS
        or not isinstance(arguments, dict | None)
    ):
        raise ValueError("the object is no call")
    return tools[name].call_with_values(arguments or {})
