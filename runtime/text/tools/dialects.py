"""Makes a validator from a tool's schema, in whichever dialect of JSON Schema its author wrote it."""

import json
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from runtime.text.tools.references import check_depth

if TYPE_CHECKING:
    from jsonschema_rs import Validator

REFUSE_NULL = ("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf")


def make_validator(schema: object, max_depth: int = 1000) -> Validator:
    """Raises ValueError if no draft accepts the schema. A reference to another document is never fetched."""
    import jsonschema_rs as library  # It is large, and a chat without tools has no use for it.

    standard = standardize(schema)
    check_depth(standard, max_depth)
    faults = []
    for make in (library.validator_for, library.Draft7Validator, library.Draft4Validator):  # Few name their draft.
        try:
            return make(standard, offline=True, validate_formats=False)
        except (library.ValidationError, library.ReferencingError) as error:
            faults.append(error.message)
    raise ValueError(faults[0])


def standardize(schema: object) -> Any:
    return json.loads(json.dumps(schema), object_hook=_standardize)


def _standardize(node: dict[str, Any]) -> dict[str, Any]:
    """Rewrites what OpenAPI and careless generators write, and no draft allows."""
    for keyword, value in list(node.items()):
        match keyword, value:
            case ("required", bool() | None | []) | ("description" | "type" | "enum" | "items" | "properties", None):
                del node[keyword]
            case "$ref", str():
                node[keyword] = quote(value, safe="#/:%$~")
            case "pattern", str():  # As in [\w-.], where browsers take the hyphen for itself.
                node[keyword] = re.sub(r"(?<!\\)(\\[wds])-", r"\1\\-", value)
    if node.get("nullable") is True and (rules := {key: node.pop(key) for key in REFUSE_NULL if key in node}):
        node["anyOf"] = [rules, {"type": "null"}]
    return node
