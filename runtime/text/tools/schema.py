"""Holds arguments to a tool's JSON Schema, which alone tells the version "3.10" from a number."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import islice
from typing import TYPE_CHECKING, Self

from pydantic import JsonValue

from runtime.errors import DeltaportError
from runtime.text.messages import Function, Tool, ToolCall
from runtime.text.tools.custom import INPUT, InputGrammar
from runtime.text.tools.dialects import make_validator
from runtime.text.tools.literals import read_literal

if TYPE_CHECKING:
    from jsonschema_rs import ValidationError

MAX_ATTEMPTS = 200
"""Combinations of readings that are tried for a call. Arguments that do not depend on each other need three."""


class Signature:
    """One tool. A call raises ValueError if no reading of its arguments fits the schema."""

    def __init__(self, name: str, schema: object, strict: bool = False) -> None:
        self.name, self.schema, self.strict = name, schema, strict
        self.held = False
        """A grammar makes its calls valid. That cannot keep a free key from repeating, so its last value counts."""
        self._quoted: Collection[str] = ()
        try:
            self._validator = make_validator(schema)
        except (ValueError, TypeError, RecursionError) as error:
            raise DeltaportError(f"the parameters of the tool {name} are not a valid JSON Schema: {error}") from None
        self.declared = frozenset(_declared(schema))
        """The names of properties, anywhere in the schema."""

    def held_to_grammar(self, quoted: Collection[str]) -> Self:
        """The grammar writes the parameters `quoted` as JSON, even where values are bare text otherwise."""
        held = copy(self)
        held.held, held._quoted = True, quoted
        return held

    def call_with_values(self, values: Mapping[str, JsonValue]) -> ToolCall:
        """A string is read as another type only where the schema refuses it, as it may "3" for a count."""
        return self._call({key: _readings(got) if isinstance(got, str) else [got] for key, got in values.items()})

    def call_with_texts(self, texts: Mapping[str, str]) -> ToolCall:
        """Bare text does not show its type, so a value may fit the schema both as text and as what it spells."""
        errors = self._validator.iter_errors({key: [] for key in texts})
        typed = {key for keys in _suspects(list(errors)) for key in keys}
        readings = {key: _readings(text, self.held) for key, text in texts.items()}
        for key, (_, *others) in readings.items():
            if others and (key in self._quoted or _is_plain(others[0], texts[key], key in typed)):
                readings[key] = [others[0], texts[key], *others[1:]]
        return self._call(readings)

    def _call(self, readings: dict[str, list[JsonValue]]) -> ToolCall:
        """Starts with each argument's first reading, and moves on to the next of those that the schema faults."""
        attempts = [dict.fromkeys(readings, 0)]
        for chosen in islice(attempts, MAX_ATTEMPTS):
            function = Function(name=self.name, arguments={key: readings[key][chosen[key]] for key in readings})
            if not (errors := list(self._validator.iter_errors(function.arguments))):
                return ToolCall(function=function)
            for keys in _suspects(errors):
                if (other := chosen | {key: (chosen[key] + 1) % len(readings[key]) for key in keys}) not in attempts:
                    attempts.append(other)
        raise ValueError(f"the arguments do not fit {self.name}")


class CustomSignature(Signature):
    """A tool that takes one text. Its grammar says which texts fit."""

    def __init__(self, name: str, schema: object, grammar: InputGrammar) -> None:
        super().__init__(name, schema)
        self.grammar = grammar
        if self.declared != {INPUT}:
            raise DeltaportError(f"the tool {name} has a grammar, so its one parameter must be named {INPUT}")

    def call_with_values(self, values: Mapping[str, JsonValue]) -> ToolCall:
        text = values.get(INPUT)
        if len(values) > 1 or not isinstance(text, str) or not self.grammar.fits(text):
            raise ValueError(f"the input does not fit {self.name}")
        return ToolCall(function=Function(name=self.name, arguments={INPUT: text}))

    def call_with_texts(self, texts: Mapping[str, str]) -> ToolCall:
        """The line break before the closing tag is a part of the input only if the grammar needs it."""
        try:
            return self.call_with_values(texts)
        except ValueError:
            return self.call_with_values({key: f"{text}\n" for key, text in texts.items()})


Toolbox = Mapping[str, Signature]


def read_tools(tools: Iterable[Tool]) -> Toolbox:
    toolbox: dict[str, Signature] = {}
    for tool in tools:
        signature: Signature
        match tool:
            case {
                "function": {"name": str(name), "parameters": schema},
                "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)},
            }:
                signature = CustomSignature(name, schema, InputGrammar(name, syntax, definition))
            case {"grammar": _}:
                raise DeltaportError("a tool's grammar needs a syntax, lark or regex, a definition and a function")
            case {"function": {"name": str(name), **function}} | {"name": str(name), **function}:
                signature = Signature(name, function.get("parameters") or {}, bool(function.get("strict")))
            case _:
                raise DeltaportError('a tool must have the form {"type": "function", "function": {"name": ...}}')
        if toolbox.setdefault(name, signature).schema != signature.schema:
            raise DeltaportError(f"two tools with different parameters are named {name}")
    return toolbox


def _readings(text: str, repeats: bool = False) -> list[JsonValue]:
    """The text itself, and then what else it may mean."""
    bare: list[JsonValue] = [] if text == text.strip() else [text.strip()]
    try:
        return [text, read_literal(text, repeats), *bare]
    except ValueError:
        return [text, *bare]


def _is_plain(value: JsonValue, text: str, typed: bool) -> bool:
    """Whether the value is likelier than the text that spells it. A schema that asks for strings gets "10115"."""
    if isinstance(value, list | dict):
        return text.lstrip().startswith(("[", "{"))
    if isinstance(value, str) or (typed and value is not None):
        return False
    return text in (json.dumps(value), str(value))


def _suspects(errors: Sequence[ValidationError]) -> Iterator[set[str]]:
    """The arguments that are at fault. Where the whole call has alternatives, there is a set for each."""
    keys = {str(error.instance_path[0]) for error in errors if error.instance_path}
    for error in errors:
        if not error.instance_path:
            keys.update(getattr(error.kind, "unexpected", ()))
            for branch in getattr(error.kind, "context", ()):
                yield from _suspects(branch)
    if keys:
        yield keys


def _declared(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield from properties
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from _declared(part)
