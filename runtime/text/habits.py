"""What a chat template needs and writes, found out by letting it render small chats."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.messages import Function, ToolCall
from runtime.text.parser import Calling, Part, ReplyParser
from runtime.text.seams import Seams, common_start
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
    def __init__(self, fill: Callable[[list[Fields], Mapping[str, Any]], str]) -> None:
        self._fill = fill
        self.shows, self.takes_greeting = cache(self._shows), cache(self._takes_greeting)

    def render(self, chat: list[Fields], variables: Mapping[str, Any]) -> str:
        """Renders the chat with its fields in the spellings that transformers gives, and that the template reads."""
        chat = [
            each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each for each in chat
        ]
        return self._fill(_in_parts(chat) if self._needs_parts else chat, variables)

    def attempt(self, chat: list[Fields], with_tools: bool = False, **variables: object) -> str:
        """The chat's text, or nothing if the template refuses it."""
        return _unless_refused(self.render, chat, variables | {"tools": [TOOL] if with_tools else None})

    @cached_property
    def form(self) -> Form | None:
        """The form that reads back a call as the template writes it, or else the one that the template asks for."""
        answering, calling = self._exchange(content="~"), self._exchange(content="", tool_calls=[CALL])
        if self.shows_calls:
            return next((form for form in FORMS if _reads_back(form, _difference(answering, calling))), None)
        asked = (form for form in FORMS if re.search(re.escape(form.opening) + INSTRUCTION, answering))
        return next((form for form in asked if form.bodies[0] is read_objects), None)

    @cached_property
    def seams(self) -> Seams:
        to_answer, ends_prompts = self._to_answer("user")
        _, *between = self.attempt(_chat("user", "assistant", "user", content="~")).split("~")
        if len(between) != 3 or not to_answer.strip():
            return Seams()
        after_result, _ = self._to_answer("user", "call", "tool")
        return Seams(to_answer, between[1], ends_prompts, "" if to_answer in after_result else after_result)

    @cached_property
    def shows_calls(self) -> bool:
        return MARK in self._exchange(content="", tool_calls=[CALL])

    @cached_property
    def shows_one_call(self) -> bool:
        """Llama 3's template refuses a turn with two, although the model writes such turns."""
        return self._exchange(content="", tool_calls=[CALL, CALL]).count(MARK) < 2

    @cached_property
    def shows_words_with_calls(self) -> bool:
        return "~" in self._exchange(content="~", tool_calls=[CALL])

    @cached_property
    def shows_last_call(self) -> bool:
        return MARK in self.attempt(_chat("user", "call"), with_tools=True)

    @cached_property
    def questions_end_loops(self) -> bool:
        """Whether a question makes the template rewrite the steps before it, as Qwen3.5's drops their reasoning."""
        loop = [QUESTION, *(message | {"reasoning_content": "Hm"} for message in _chat("call")), *_chat("tool")]
        steps = self.attempt(loop, with_tools=True).partition(loop[-1]["content"])[0]
        return not self.attempt([*loop, QUESTION], with_tools=True).startswith(steps)

    def _shows(self, *roles: str, with_tools: bool = False) -> bool:
        """Whether messages in these roles all appear, and in their order."""
        chat = _chat(*roles)
        in_order = ".*".join(message["content"] for message in chat if message["content"])
        return bool(re.search(in_order, self.attempt(chat, with_tools), re.DOTALL))

    def _takes_greeting(self, with_tools: bool) -> bool:
        """Whether the assistant may speak first. With tools, Llama 3's template takes any speaker for the user."""
        greeted, asked = (self.attempt(_chat(role, "user"), with_tools) for role in ("assistant", "user"))
        return self.shows("assistant", "user", with_tools=with_tools) and greeted != asked

    def _to_answer(self, *roles: str) -> tuple[str, bool]:
        """What follows the last of these messages both in a prompt and in a history, and whether it ends the prompt."""
        chat = _chat(*roles, "assistant", "user")
        last = chat[-3]["content"]
        prompted, answered = (self.attempt(each).partition(last)[2] for each in (chat[:-2], chat))
        shared = prompted[: common_start(prompted, answered)]
        return shared, shared == prompted

    @cached_property
    def _needs_parts(self) -> bool:
        """MiniMax's template reads only contents that are lists."""
        chat = [QUESTION | {"content": MARK}]
        if MARK in _unless_refused(self._fill, chat, {"tools": None}):
            return False
        return MARK in _unless_refused(self._fill, _in_parts(chat), {"tools": None})

    def _exchange(self, **reply: object) -> str:
        return self.attempt([QUESTION, {"role": "assistant", **reply}, QUESTION], with_tools=True)


def _chat(*roles: str, content: str = "") -> list[Fields]:
    """A message in each role, with a text of its own. The role `call` is the assistant calling a tool."""

    def message(index: int, role: str) -> Fields:
        if role == "call":
            return {"role": "assistant", "content": "", "tool_calls": [CALL]}
        answers = {"tool_call_id": CALL["id"]} if role == "tool" else {}
        return {"role": role, "content": content or f"Giraffe{index}", **answers}

    return [message(index, role) for index, role in enumerate(roles)]


def _unless_refused(render: Callable[..., str], chat: list[Fields], variables: Mapping[str, Any]) -> str:
    try:
        return render(chat, variables)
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
    start, end = (common_start(usual[::step], text[::step]) for step in (1, -1))
    return text[start : len(text) - end]


def _reads_back(form: Form, reply: str) -> bool:
    parser = ReplyParser(Part.ANSWER, calling=Calling(replace(form, bodies=form.bodies[:1]), read_tools([TOOL])))
    pieces = parser.feed(reply) + parser.finish(turn_ended=True)
    return [piece.tool_call.function for piece in pieces if piece.tool_call] == [FUNCTION]
