"""Reads a value that is written as JSON or as Python prints it. Models mix the two."""

import json
import re
from collections.abc import Iterable

from pydantic import JsonValue

from runtime.text.messages import require_shallow

TOKEN = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*+)(\1?)|[A-Za-z]+|[()]|,(?=\s*+[\])}])""", re.DOTALL)
"""A string, a word, a parenthesis or a trailing comma."""
ESCAPE = re.compile(r'\\(?:x([0-9a-f]{2})|U(00[01][0-9a-f]{5})|.)|"', re.DOTALL)
AS_JSON = {"none": "null", "(": "[", ")": "]", ",": "", "\\'": "'", '"': '\\"'}


def read_literal(text: str, repeats: bool = False) -> JsonValue:
    """Raises ValueError unless it is one value that JSON can carry. With `repeats`, a key's last value counts."""
    try:
        value = json.loads(TOKEN.sub(_token, text), strict=False, object_pairs_hook=dict if repeats else unique)
        require_shallow(value, "the value")  # Python reads depths that would overflow the stack of a validator.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Refuses 1e999 and half a surrogate pair.
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return value


def unique[T](pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    found: dict[str, T] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"{key} has two values")
    return found


def _token(token: re.Match[str]) -> str:
    opening, content, closing = token.groups()
    if not opening:
        return AS_JSON.get(token[0].lower(), token[0].lower())
    if not closing:
        raise ValueError("a string is not closed")
    return f'"{ESCAPE.sub(_escape, content)}"'


def _escape(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return json.dumps(chr(int(code, 16)))[1:-1]
    return AS_JSON.get(escape[0], escape[0])
