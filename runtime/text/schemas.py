"""Puts a JSON Schema into the form that llguidance enforces, or refuses it by the keyword that stands in the way."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.messages import TooDeep, require_shallow
from runtime.text.tools.dialects import make_validator, standardize
from runtime.text.tools.references import find

Node = dict[str, Any]

MAX_CHARACTERS, MAX_DEPTH, MAX_PROPERTIES = 200_000, 100, 400
_LARGEST = 2**53 - 1
_CEILINGS = {
    "maximum": _LARGEST,
    "exclusiveMaximum": _LARGEST,
    "maxItems": 10_000,
    "maxProperties": 10_000,
    "maxLength": 10**6,
}
"""Generated schemas state their language's limits, which llguidance cannot compile. Lower ones keep a reply valid."""

_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "minItems", "minProperties", "maxLength", "maxItems", "maxProperties")
_PLAIN = {"type", "const", "enum", "required", "pattern", "format", *_BOUNDS, *_COUNTS}
_ONE = {"items", "additionalProperties"}
_LISTED = {"anyOf", "allOf", "oneOf", "prefixItems"}
_NAMED = {"properties", "patternProperties"}
_REFUSED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
}
"""Any other keyword is an annotation, or has no effect without one of these."""
_HARMLESS = (("uniqueItems", False), ("propertyNames", {"type": "string"}))
_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
    *("idn-email", "idn-hostname", "uri-reference", "iri", "iri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
"""The standard's. llguidance enforces the first row, and refuses the others. Any further name is an annotation."""


class Unenforceable(ValueError):
    """The message names the keyword."""


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Unenforceable as error:
        raise DeltaportError(f"{subject} cannot be enforced: {error}") from None


class Schema:
    """`root` and `definitions` have only keywords that assert something. Each `$ref` names one of the definitions."""

    def __init__(self, schema: object) -> None:
        self._document = _checked(schema)
        self._pointers: list[str] = []
        self.root = self._convert(self._document)
        self.definitions: dict[str, Node | bool] = {}
        for index, pointer in enumerate(self._pointers):  # It grows as they are converted.
            if not isinstance(target := find(self._document, pointer), dict | bool):
                raise Unenforceable(f"the $ref {pointer} is no path to a schema within it, such as #/$defs/name")
            self.definitions[str(index)] = self._convert(target)
        for definition in self.definitions.values():
            self.resolve(definition)

    def resolve(self, node: Node | bool) -> Node | bool:
        """What a node stands for that only refers to another."""
        for _ in range(MAX_DEPTH):
            match node:
                case {"$ref": reference, **rest} if not rest:
                    node = self.definitions[reference.rpartition("/")[2]]
                case {"allOf": [only], **rest} if not rest:
                    node = only
                case _:
                    return {} if node is True else node
        raise Unenforceable("a $ref leads only to further ones")

    def rule(self, node: Node | bool, spaced: bool) -> str:
        """In llguidance's syntax. Values are laid out as by `json.dumps`, or if `spaced` in any usual way."""
        definitions = self.definitions if '"$ref"' in json.dumps(node) else {}
        return "%json " + json.dumps(
            {"x-guidance": _SPACED if spaced else _FIXED, "allOf": [node], "$defs": definitions}
        )

    def _convert(self, node: Node | bool) -> Node | bool:
        if isinstance(node, bool):
            return node
        if node is not self._document and "$id" in node and '"$ref"' in json.dumps(node):
            raise Unenforceable("it has a $ref under an inner $id")
        converted: Node = {}
        for keyword, value in _narrowed(_modern(node)).items():
            _check_keyword(keyword, value, node)
            if keyword in _ONE:
                converted[keyword] = self._convert(value)
            elif keyword in _LISTED:
                converted[keyword] = [self._convert(each) for each in value]
            elif keyword in _NAMED:
                converted[keyword] = {name: self._convert(each) for name, each in value.items()}
            elif keyword == "$ref":
                self._pointers += [] if value in self._pointers else [value]
                converted[keyword] = f"#/$defs/{self._pointers.index(value)}"
            elif keyword in _PLAIN and (keyword != "format" or value in _FORMATS):
                converted[keyword] = value
        return converted


def _checked(schema: object) -> Node | bool:
    try:
        require_shallow(schema, "it")
        if len(json.dumps(schema, allow_nan=False)) > MAX_CHARACTERS:
            raise ValueError(f"it has more than {MAX_CHARACTERS:,} characters")
        make_validator(schema, MAX_DEPTH)
    except TooDeep:
        raise Unenforceable(f"it is nested more than {MAX_DEPTH} levels deep") from None
    except (ValueError, TypeError) as error:
        raise Unenforceable(str(error)[:300]) from None
    return standardize(schema)


def _modern(node: Node) -> Node:
    """Rewrites what earlier drafts say in another way."""
    node = dict(node)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    return node


def _narrowed(node: Node) -> Node:
    floors = {key: max(node[key], -_LARGEST) for key in ("minimum", "exclusiveMinimum") if key in node}
    return node | floors | {key: min(node[key], ceiling) for key, ceiling in _CEILINGS.items() if key in node}


def _check_keyword(keyword: str, value: Any, node: Mapping[str, Any]) -> None:
    if keyword in _REFUSED and (keyword, value) not in _HARMLESS:
        raise Unenforceable(f"it has the keyword {keyword}")
    if keyword in ("minItems", "minLength") and value > (ceiling := _CEILINGS[keyword.replace("min", "max")]):
        raise Unenforceable(f"its {keyword} is over {ceiling:,}")
    if keyword == "properties" and len(value) > MAX_PROPERTIES:
        raise Unenforceable(f"an object has more than {MAX_PROPERTIES} properties")
    if keyword == "minProperties" and value > max(1, len(node.get("required", ()))):  # A grammar lets names repeat.
        raise Unenforceable("its minProperties is over 1, and over the number that it requires by name")
