"""What all the endpoints of one vendor have in common: errors, model cards and counts."""

from datetime import UTC, datetime

from runtime.server.errors import TOO_LONG, ApiError
from runtime.server.request import Json


class OpenAI:
    @staticmethod
    def error(error: ApiError) -> Json:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    @staticmethod
    def card(name: str, context: int, loaded: int) -> Json:
        return {"id": name, "object": "model", "created": loaded, "owned_by": "deltaport", "max_model_len": context}

    @staticmethod
    def cards(cards: list[Json]) -> Json:
        return {"object": "list", "data": cards}

    @staticmethod
    def count(tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}


class Anthropic:
    ERRORS = {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        429: "rate_limit_error",
        500: "api_error",
    }

    @classmethod
    def error(cls, error: ApiError) -> Json:
        """There are no codes. Agents know by the message's first words when to shorten their history."""
        message = f"prompt is too long: {error}" if error.code == TOO_LONG else str(error)
        kind = cls.ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    @staticmethod
    def card(name: str, context: int, loaded: int) -> Json:
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(loaded, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }

    @staticmethod
    def cards(cards: list[Json]) -> Json:
        names = [card["id"] for card in cards] or [None]
        return {"data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}

    @staticmethod
    def count(tokens: int) -> Json:
        return {"input_tokens": tokens}
