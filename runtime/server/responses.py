"""A reply in OpenAI's shapes: whole, or as the chunks of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from runtime.reply import Reply
from runtime.text.messages import ToolCall
from runtime.text.parser import Piece

Json = dict[str, Any]


class Shape(ABC):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, model_name: str) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model_name}

    def whole(self, reply: Reply) -> Json:
        return self._envelope(self.whole_kind, self._content(reply), reply.finish) | {"usage": _usage(reply)}

    def chunk(self, piece: Piece, finish: str | None = None) -> Json:
        return self._envelope(self.chunk_kind, self._delta(piece), finish)

    def usage_chunk(self, reply: Reply) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": _usage(reply)}

    def _envelope(self, kind: str, content: Json, finish: str | None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": "length" if finish == "context" else finish}
        return self._head | {"object": kind, "choices": [choice]}

    @abstractmethod
    def _content(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _delta(self, piece: Piece) -> Json: ...


class CompletionShape(Shape):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, piece: Piece) -> Json:
        return {"text": piece.text}


class ChatShape(Shape):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _opened = False
    _calls = 0

    def _content(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [_call(call) for call in reply.tool_calls]}
        return {"message": message}

    def _delta(self, piece: Piece) -> Json:
        delta: Json = {} if self._opened else {"role": "assistant", "content": ""}
        self._opened = True
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_call:
            delta["tool_calls"] = [{"index": self._calls, **_call(piece.tool_call)}]
            self._calls += 1
        return {"delta": delta}


def _call(call: ToolCall) -> Json:
    arguments = json.dumps(call.function.arguments, ensure_ascii=False)
    return {"id": call.id, "type": call.type, "function": {"name": call.function.name, "arguments": arguments}}


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": len(reply.tokens),
        "total_tokens": reply.prompt_tokens + len(reply.tokens),
        "prompt_tokens_details": {"cached_tokens": reply.reused},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
