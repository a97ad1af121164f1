"""Failures with an HTTP status. Each dialect writes them in its own shape."""

import logging
import traceback

from starlette.requests import ClientDisconnect

from runtime.errors import DeltaportError, PromptTooLong

logger = logging.getLogger(__name__)

MAX_MESSAGE = 1000
"""A message may quote the request, which must not make it long."""
TOO_LONG = "context_length_exceeded"


class ApiError(DeltaportError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(shorten(message, MAX_MESSAGE))
        self.status, self.code, self.param = status, code, param and shorten(param, 100)

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return ApiError(400, str(error), TOO_LONG)
        case DeltaportError():
            return ApiError(400, str(error))
        case ClientDisconnect():
            return ApiError(400, "the body is incomplete")
    # The exception's own message may quote the request.
    logger.error("%s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(500, "the request failed. The server's log says where")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
