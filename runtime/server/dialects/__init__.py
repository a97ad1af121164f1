"""The APIs that the server speaks. A dialect translates a body into a `Request`, and replies into its own events."""

from starlette.requests import HTTPConnection

from runtime.server.dialects.base import Body
from runtime.server.dialects.chat import ChatBody
from runtime.server.dialects.completions import CompletionBody
from runtime.server.dialects.messages.body import MessagesBody
from runtime.server.dialects.responses.body import ResponsesBody
from runtime.server.dialects.vendors import Anthropic, OpenAI

GENERATORS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
COUNTERS: dict[str, type[Body]] = {
    "/v1/responses/input_tokens": ResponsesBody,
    "/v1/messages/count_tokens": MessagesBody,
}


def vendor_of(http: HTTPConnection) -> type[OpenAI | Anthropic]:
    """Both have /v1/models, so only a header tells their clients apart there."""
    path = http.scope["path"]
    if path.startswith("/v1/messages"):
        return Anthropic
    return Anthropic if "anthropic-version" in http.headers and path not in GENERATORS | COUNTERS else OpenAI
