"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from runtime.reply import Reply
from runtime.server.dialects.base import arguments_text, logprob_entries
from runtime.server.dialects.choices import ChoicesBody, ChoicesWriter, token_limit
from runtime.server.dialects.fields import of_types
from runtime.server.dialects.history import narrowed
from runtime.server.limits import MAX_MESSAGES, MAX_TOOLS, at_most
from runtime.server.request import Effort, Json, Many
from runtime.text.logprobs import Logprob
from runtime.text.messages import ToolCall
from runtime.text.parser import Piece


class ChatBody(ChoicesBody):
    IDLE = ChoicesBody.IDLE | {"include_reasoning", "prediction", "verbosity"}
    NEUTRAL = ChoicesBody.NEUTRAL | {"modalities": ["text"], "functions": [], "function_call": "none"}

    messages: Annotated[Many[Json], Field(min_length=1), at_most(MAX_MESSAGES)]
    max_completion_tokens: int | None = Field(None, ge=-1)
    tools: Annotated[Many[Json], of_types("function"), at_most(MAX_TOOLS)] = []
    """Kept as they were sent, since the template prints them key by key."""
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = Field(None, ge=0)
    enable_thinking: bool | None = None
    chat_template_kwargs: Annotated[Json, at_most(100)] = {}

    @model_validator(mode="after")
    def _check_thinking(self) -> Self:
        if not isinstance(self.chat_template_kwargs.get("enable_thinking", False), bool):
            raise ValueError("enable_thinking must be true or false")
        by_effort = self.reasoning_effort and self.reasoning_effort != "none"
        if {True, False} <= {by_effort, self.enable_thinking, self.chat_template_kwargs.get("enable_thinking")}:
            raise ValueError("enable_thinking and reasoning_effort contradict each other")
        return self

    def translate(self) -> Json:
        variables = dict(self.chat_template_kwargs)
        think = variables.pop("enable_thinking", self.enable_thinking)
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        options = {"max_tokens": token_limit(limit), "logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        tools, tool_choice = self.tools, self.tool_choice
        match tool_choice:
            case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": list(allowed)}}:
                tools, tool_choice = narrowed(tools, allowed), mode
        return {
            "messages": self.messages,
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.response_format,
            "think": think,
            "effort": self.reasoning_effort,
            "reasoning_budget": self.reasoning_budget,
            "template_variables": variables,
            "options": self.options() | options,
            "choices": self.n,
        }

    def writer(self, model_name: str) -> ChatWriter:
        return ChatWriter(model_name, self, self.logprobs)


class ChatWriter(ChoicesWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _calls = 0

    def _content(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "reasoning_content": reply.reasoning or None}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": [_call(call) for call in reply.tool_calls]}
        return {"message": message, "logprobs": self._entries(reply.logprobs)}

    def _delta(self, piece: Piece, first: bool) -> Json:
        delta: Json = {}
        if first:
            delta, self._calls = {"role": "assistant", "content": ""}, 0
        if piece.text:
            delta["content"] = piece.text
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_call:
            delta["tool_calls"] = [{"index": self._calls, **_call(piece.tool_call)}]
            self._calls += 1
        return {"delta": delta, "logprobs": self._entries(piece.logprobs)}

    def _entries(self, logprobs: Sequence[Logprob]) -> Json | None:
        return {"content": logprob_entries(logprobs), "refusal": None} if self._logprobs else None


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": call.type,
        "function": {"name": call.function.name, "arguments": arguments_text(call)},
    }
