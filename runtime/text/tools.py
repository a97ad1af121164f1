"""Reads the body of a <tool_call> element, in either of the forms that Qwen models write."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import JsonValue
from pydantic_core import from_json

from runtime.text.messages import Function, Tool, ToolCall

FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
"""Qwen3.5's template prints values as Python does, and so the model does too."""


def parse_call(body: str, tools: Sequence[Tool]) -> ToolCall | None:
    """Returns None for a malformed call."""
    try:
        if element := FUNCTION.fullmatch(body):
            return ToolCall(function=_from_xml(element[1], element[2].strip(), tools))
        return ToolCall(function=Function.model_validate(from_json(body, allow_inf_nan=False)))
    except ValueError:
        return None


def _from_xml(name: str, children: str, tools: Sequence[Tool]) -> Function:
    if PARAMETER.sub("", children):
        raise ValueError("text outside the parameters")
    declared = (tool.get("function", tool) for tool in tools)
    schema = next((function.get("parameters") for function in declared if function.get("name") == name), None)
    properties = _field(schema, "properties")
    arguments = {key: _typed(text, _types(_field(properties, key))) for key, text in PARAMETER.findall(children)}
    return Function(name=name, arguments=arguments)


def _typed(text: str, types: set[str]) -> JsonValue:
    """Values are bare text, so only the schema tells the postal code "10115" from a number."""
    try:
        value = from_json(PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
    except ValueError:
        return text
    return text if "string" in types and not (value is None and "null" in types) else value


def _types(schema: object) -> set[str]:
    """The JSON types that a schema names."""
    types = {name for name in _as_list(_field(schema, "type")) if isinstance(name, str)}
    if any(isinstance(choice, str) for choice in _as_list(_field(schema, "enum"))):
        types.add("string")
    return types.union(*(_types(choice) for key in ("anyOf", "oneOf") for choice in _as_list(_field(schema, key))))


def _field(schema: object, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
