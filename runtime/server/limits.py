"""What one request may hold. JSON is measured before it is parsed, since a small text can spell millions of objects."""

from collections.abc import Iterable, Sized

import numpy as np
from pydantic import BeforeValidator
from pydantic_core import from_json
from starlette.requests import Request

from runtime.server.errors import ApiError

MAX_WAITING = 16
MAX_BODY = 64 << 20
"""A dozen photos from a phone, in base64."""
MAX_VALUES = 300_000
MAX_DEPTH = 100
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_SCHEMA = 256 << 10
MAX_CHOICES = 16

_NO_MARK = bytes(set(range(256)) - set(b'"[]{},'))


async def read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is larger than {limit:,} bytes. See --max-body", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def read_json(body: bytes) -> object:
    check_json("the body", [body])
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None


def check_json(name: str, texts: Iterable[bytes]) -> None:
    """Refuses texts that have too many values together, or nest too deeply. They need not be valid."""
    values = 0
    for text in texts:
        marks = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_MARK), "S1")
        marks = marks[~np.logical_xor.accumulate(marks == b'"')]  # those outside strings
        opens, closes = (marks == b"[") | (marks == b"{"), (marks == b"]") | (marks == b"}")
        values += int(opens.sum() + (marks == b",").sum())
        if values > MAX_VALUES:
            raise ApiError(400, f"there are more than {MAX_VALUES:,} JSON values in {name}", "request_too_complex")
        if (opens.astype(np.int8) - closes).cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ApiError(400, f"JSON nests more than {MAX_DEPTH} deep in {name}", "request_too_complex")


def at_most(limit: int) -> BeforeValidator:
    """Bounds a list or an object before its entries are validated."""

    def check(entries: object) -> object:
        if isinstance(entries, Sized) and not isinstance(entries, str) and len(entries) > limit:
            raise ValueError(f"has {len(entries):,} entries, and the limit is {limit:,}")
        return entries

    return BeforeValidator(check)
