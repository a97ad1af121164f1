"""The two halves of a dialect: the body that it reads, and the writer of its answer."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

from pydantic import ValidationError

from runtime.reply import Reply
from runtime.server.dialects.fields import Fields, refusal
from runtime.server.errors import ApiError
from runtime.server.request import Json, Request
from runtime.server.worker import Began, Ended, Step
from runtime.text.logprobs import Logprob
from runtime.text.messages import ToolCall
from runtime.text.parser import Piece

Events = Iterator[Json]


class Body(Fields):
    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    @classmethod
    def parse(cls, fields: object) -> tuple[Self, Request]:
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            body = cls.model_validate(fields)
            return body, Request.model_validate(body.translate() | {"stream": body.stream})
        except ValidationError as error:
            raise refusal(error) from None

    @abstractmethod
    def translate(self) -> Json:
        """The fields of the `Request`."""

    @abstractmethod
    def writer(self, model_name: str) -> Writer: ...

    def options(self) -> Json:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}


class Writer(ABC):
    """Turns the steps of a job into a stream's events. After the same steps, it can give the answer whole."""

    last_words: ClassVar[bytes] = b""

    def __init__(self) -> None:
        self.replies: list[Reply] = []

    def write(self, steps: Iterable[Step]) -> list[Json]:
        events: list[Json] = []
        for step in steps:
            match step:
                case Began(reply):
                    self.replies.append(reply)
                    events += self.begin()
                case Piece():
                    events += self.add(step)
                case Ended(reply):
                    events += self.end(reply)
        return events

    def frame(self, event: Json) -> str:
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n"

    @abstractmethod
    def begin(self) -> Events: ...

    @abstractmethod
    def add(self, piece: Piece) -> Events: ...

    @abstractmethod
    def end(self, reply: Reply) -> Events: ...

    @abstractmethod
    def close(self) -> Events:
        """What follows the last reply."""

    @abstractmethod
    def beat(self) -> Events:
        """An event that says nothing, at any point of the stream. Some clients' clocks would ignore a comment."""

    @abstractmethod
    def fail(self, error: ApiError) -> Events: ...

    @abstractmethod
    def whole(self) -> Json: ...


class BlockWriter(Writer):
    """For answers that are a list of blocks: a run of reasoning, a run of text, or one call."""

    def __init__(self) -> None:
        super().__init__()
        self._block: list[Piece] = []
        self._started = False

    def begin(self) -> Events:
        if not self._started:
            self._started = True
            yield from self._start()

    def add(self, piece: Piece) -> Events:
        if self._block and (piece.tool_call or bool(piece.text) != bool(self._block[0].text)):
            yield from self._end_block()
        if not self._block:
            yield from self._open_block(piece)
        self._block.append(piece)
        yield from self._extend_block(piece)
        if piece.tool_call:
            yield from self._end_block()

    def end(self, reply: Reply) -> Events:
        if not (reply.text or reply.reasoning or reply.tool_calls):  # Clients expect a block, if only an empty one.
            yield from self.add(Piece())
        yield from self._end_block(cut_off=reply.finish in ("length", "context"))

    @abstractmethod
    def _start(self) -> Events: ...

    @abstractmethod
    def _open_block(self, first: Piece) -> Events: ...

    @abstractmethod
    def _extend_block(self, piece: Piece) -> Events: ...

    @abstractmethod
    def _close_block(self, whole: Piece, cut_off: bool) -> Events: ...

    def _end_block(self, cut_off: bool = False) -> Events:
        if pieces := self._block:
            self._block = []
            text, reasoning = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
            logprobs = tuple(logprob for piece in pieces for logprob in piece.logprobs)
            yield from self._close_block(Piece(text, reasoning, pieces[0].tool_call, logprobs), cut_off)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.function.arguments, ensure_ascii=False)


def logprob_entries(logprobs: Iterable[Logprob], with_bytes: bool = True) -> list[Json]:
    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob} | ({"bytes": list(each.bytes)} if with_bytes else {})

    return [entry(each) | {"top_logprobs": [entry(other) for other in each.top]} for each in logprobs]
