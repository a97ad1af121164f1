"""What a chat template needs and writes, found out by letting it render small chats."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.messages import Function, Tool, ToolCall
from runtime.text.parser import Calling, Part, ReplyParser
from runtime.text.seams import Seams
from runtime.text.tools.forms import FORMS, Form
from runtime.text.tools.objects import read_objects
from runtime.text.tools.schema import read_tools

Fields = dict[str, Any]
"""A message, as the template gets it."""

MARK = "Zebra crossing"
FUNCTION = Function(name="look_up", arguments={"term": MARK})
SCHEMA = {"type": "object", "properties": {"term": {"type": "string", "description": "A term"}}, "required": ["term"]}
TOOL = {"type": "function", "function": {"name": FUNCTION.name, "description": "Looks up", "parameters": SCHEMA}}
CALL = ToolCall(function=FUNCTION).model_dump()
QUESTION = {"role": "user", "content": "Hello"}
INSTRUCTION = r"""[\s\[]*\{+["']?name\b.*\barguments\b"""
"""How a system prompt sketches a call in JSON."""


class Habits:
    def __init__(self, render: Callable[[list[Fields], Sequence[Tool]], str]) -> None:
        self._render = render

    @cached_property
    def form(self) -> Form | None:
        """The form that reads back a call as the template writes it, or else the one that the template asks for."""
        answering, calling = self._exchange(content="~"), self._exchange(content="", tool_calls=[CALL])
        if self._shows_calls:
            return next((form for form in FORMS if _reads_back(form, _difference(answering, calling))), None)
        asked = (form for form in FORMS if re.search(re.escape(form.opening) + INSTRUCTION, answering))
        return next((form for form in asked if form.bodies[0] is read_objects), None)

    @cached_property
    def seams(self) -> Seams:
        first, answer, second = ({"role": role, "content": "~"} for role in ("user", "assistant", "user"))
        asking, answered = (self._try(self.adapt(chat)) for chat in ([first], [first, answer, second]))
        _, *between = answered.split("~")
        if len(between) != 3:
            return Seams()
        prompted = asking.partition("~")[2]
        to_answer = os.path.commonprefix([prompted, between[0]])  # noqa: RUF071
        return Seams(to_answer, between[1], ends_prompts=to_answer == prompted)

    def adapt(self, messages: list[Fields]) -> list[Fields]:
        """The messages in a shape of which the template loses nothing."""
        messages = [each for message in messages for each in self._adapt_calls(message)]
        return _in_parts(messages) if self._needs_parts else messages

    def _adapt_calls(self, message: Fields) -> Iterator[Fields]:
        calls = message.get("tool_calls")
        if not calls:  # Templates take even an empty list for a call.
            yield {key: value for key, value in message.items() if key != "tool_calls"}
        elif not self._shows_calls and self.form:
            lines = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            written = [f"{self.form.opening}\n{line}\n{self.form.closing}" for line in lines]
            yield message | {"content": "\n".join(filter(None, [message["content"], *written]))}
        elif len(calls) > 1 and self._shows_one_call:
            yield message | {"tool_calls": calls[:1]}
            yield from ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            yield message

    @cached_property
    def _needs_parts(self) -> bool:
        """MiniMax's template reads only contents that are lists."""
        chat = [QUESTION | {"content": MARK}]
        return MARK not in self._try(chat) and MARK in self._try(_in_parts(chat))

    @cached_property
    def _shows_calls(self) -> bool:
        return MARK in self._exchange(content="", tool_calls=[CALL])

    @cached_property
    def _shows_one_call(self) -> bool:
        """Llama 3's template refuses a turn with two, although the model writes such turns."""
        return self._shows_calls and self._exchange(content="", tool_calls=[CALL, CALL]).count(MARK) < 2

    def _exchange(self, **reply: object) -> str:
        chat: list[Fields] = [QUESTION, {"role": "assistant", **reply}, QUESTION]
        return self._try(_in_parts(chat) if self._needs_parts else chat, [TOOL])

    def _try(self, chat: list[Fields], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(chat, tools)
        except DeltaportError:
            return ""


def _in_parts(messages: list[Fields]) -> list[Fields]:
    """A tool's result also names its tool."""
    names = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}

    def part(message: Fields) -> Fields:
        name = message.get("name") or names.get(message.get("tool_call_id"), "")
        return {"type": "text", "text": message["content"], "name": name}

    return [message | {"content": [part(message)]} for message in messages]


def _difference(usual: str, text: str) -> str:
    """What is left of `text` without the start and the end that it shares with `usual`."""
    start, end = (len(os.path.commonprefix([usual[::step], text[::step]])) for step in (1, -1))  # noqa: RUF071
    return text[start : len(text) - end]


def _reads_back(form: Form, reply: str) -> bool:
    parser = ReplyParser(Part.ANSWER, calling=Calling(replace(form, bodies=form.bodies[:1]), read_tools([TOOL])))
    pieces = parser.feed(reply) + parser.finish(turn_ended=True)
    return [piece.tool_call.function for piece in pieces if piece.tool_call] == [FUNCTION]
