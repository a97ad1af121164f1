"""OpenAI's /v1/completions."""

from collections.abc import Sequence

from pydantic import Field, field_validator

from runtime.reply import Reply
from runtime.server.dialects.choices import ChoicesBody, ChoicesWriter, token_limit
from runtime.server.dialects.fields import unsupported
from runtime.server.request import Json, Many, Schema
from runtime.text.logprobs import Logprob
from runtime.text.parser import Piece


class CompletionBody(ChoicesBody):
    prompt: str | Many[int]
    max_tokens: int = Field(16, ge=-1)
    logprobs: int | None = None
    """How many alternatives to report for each token."""
    response_format: Schema | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_prompt(cls, prompt: object) -> object:
        match prompt:
            case [str() | list() as only]:
                return only
            case [str() | list(), *_]:
                raise unsupported("several in one request")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_not_zero(cls, logprobs: object) -> object:
        return None if logprobs is False else logprobs

    def translate(self) -> Json:
        options: Json = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs or 0}
        options = self.options() | options | {"max_tokens": token_limit(self.max_tokens)}
        return {"prompt": self.prompt, "response_format": self.response_format, "options": options, "choices": self.n}

    def writer(self, model_name: str) -> CompletionWriter:
        return CompletionWriter(model_name, self, self.logprobs is not None)


class CompletionWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text, "logprobs": self._columns(reply.logprobs)}

    def _delta(self, piece: Piece, first: bool) -> Json:
        return {"text": piece.text, "logprobs": self._columns(piece.logprobs)}

    def _columns(self, logprobs: Sequence[Logprob]) -> Json | None:
        if not self._logprobs:
            return None
        return {
            "tokens": [each.token for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [{other.token: other.logprob for other in (*each.top, each)} for each in logprobs],
        }
