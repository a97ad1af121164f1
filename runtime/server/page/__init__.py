"""The chat page: its files, and the Markdown that it asks to have rendered."""

from importlib.resources import files

from pydantic import Field, ValidationError
from starlette.responses import Response

from runtime.server.dialects.fields import Fields, refusal
from runtime.server.request import Json
from runtime.text.markdown import PARSER, split_settled

FILES = {"/": "index.html"} | {f"/page/{name}": name for name in ("chat.js", "api.js", "chats.js", "style.css")}
MOST_CHARACTERS = 2**18
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "style-src-attr 'unsafe-inline'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "cache-control": "no-cache",
}


def file(path: str) -> Response:
    name = FILES[path]
    return Response((files(__name__) / name).read_bytes(), headers=_HEADERS, media_type=_TYPES[name.partition(".")[2]])


class _Text(Fields):
    text: str = Field(max_length=MOST_CHARACTERS)


def render(fields: object) -> Json:
    """While a reply streams, the page keeps the `settled` HTML, and sends only the `rest` again with what follows."""
    try:
        text = _Text.model_validate(fields).text
    except ValidationError as error:
        raise refusal(error) from None
    settled, rest = split_settled(text)
    return {"whole": PARSER.render(text), "settled": PARSER.render(settled), "open": PARSER.render(rest), "rest": rest}
