"""What OpenAI's chat and text completions share: their options, and answers made of numbered choices."""

import time
from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import AliasChoices, BaseModel, Field

from runtime.reply import Reply
from runtime.server.dialects.base import Body, Events, Writer, new_id
from runtime.server.dialects.fields import Stop
from runtime.server.dialects.vendors import OpenAI
from runtime.server.errors import ApiError
from runtime.server.limits import MAX_CHOICES, at_most
from runtime.server.request import Json
from runtime.text.parser import Piece

OPENAI_LABELS = {
    *("metadata", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class StreamOptions(BaseModel):
    """The others concern only the transport."""

    include_usage: bool | None = False


class ChoicesBody(Body):
    IDLE = OPENAI_LABELS | {"cache_prompt", "cache_salt", "id_slot", "keep_alive", "return_progress", "usage"}
    NEUTRAL = {
        **{"best_of": 1, "echo": False, "suffix": "", "ignore_eos": False, "min_tokens": 0},
        **{"typical_p": 1, "tfs_z": 1, "top_a": 0, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0},
    }

    max_tokens: int | None = Field(None, ge=-1)
    """-1 means no limit."""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stop = []
    stream_options: StreamOptions = StreamOptions()
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: Annotated[dict[int, float], at_most(4096)] = {}
    seed: int | None = None

    def options(self) -> Json:
        names = ("stop", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "seed")
        return super().options() | {name: getattr(self, name) for name in names}


def token_limit(count: int | None) -> int | None:
    if count == 0:
        raise ApiError(400, "max_tokens must be 1 or more, or -1 for no limit", param="max_tokens")
    return None if count == -1 else count


class ChoicesWriter(Writer):
    ID_PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]
    last_words = b"data: [DONE]\n\n"

    def __init__(self, model_name: str, body: ChoicesBody, logprobs: bool) -> None:
        super().__init__()
        self._head = {"id": new_id(self.ID_PREFIX), "created": int(time.time()), "model": model_name}
        self._choices, self._include_usage, self._logprobs = body.n, body.stream_options.include_usage, logprobs
        self._index, self._first = 0, True
        """The choice that is being written or waited for, and whether it has had no chunk yet."""

    def begin(self) -> Events:
        yield self._chunk(Piece())

    def add(self, piece: Piece) -> Events:
        yield self._chunk(piece)

    def end(self, reply: Reply) -> Events:
        yield self._chunk(Piece(), reply.finish)
        self._index, self._first = self._index + 1, True

    def close(self) -> Events:
        if self._include_usage:
            yield self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage()}

    def beat(self) -> Events:
        if self._index < self._choices:
            yield self._chunk(Piece())

    def fail(self, error: ApiError) -> Events:
        yield OpenAI.error(error)

    def whole(self) -> Json:
        choices = [_choice(index, self._content(reply), reply.finish) for index, reply in enumerate(self.replies)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _content(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece, first: bool) -> Json: ...

    def _chunk(self, piece: Piece, finish: str | None = None) -> Json:
        delta, self._first = self._delta(piece, self._first), False
        return self._head | {"object": self.CHUNK, "choices": [_choice(self._index, delta, finish)]}

    def _usage(self) -> Json:
        first, generated = self.replies[0], sum(len(reply.tokens) for reply in self.replies)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": first.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": first.reused},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self.replies)},
        }


def _choice(index: int, content: Json, finish: str | None) -> Json:
    return {"index": index, **content, "finish_reason": "length" if finish == "context" else finish}
