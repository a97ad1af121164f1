"""Writes a chat as the text of a prompt."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.controls import BREAK, Controls, keep_as_text
from runtime.text.habits import Fields, Habits
from runtime.text.history import arrange_roles, spell_calls, split_calls
from runtime.text.messages import Message, Tool, require_shallow
from runtime.text.parser import END_THINK, THINK, Part
from runtime.text.seams import common_start
from runtime.text.template import Template
from runtime.text.thinking import INSIDE_WORD, OPEN, Thinking, without_reasoning

END_OF_THOUGHT, END_OF_ANSWER = (f"{secrets.token_hex()} " for _ in range(2))
"""Show where a text that is to be continued ends in a prompt. The space is lost if the template trims the text."""


@dataclass(frozen=True)
class Draft:
    """A prompt before it is encoded."""

    text: str
    part: Part
    begun: str = ""


class Writer:
    """Without a template, a chat is its messages run together."""

    def __init__(
        self, template: Template | None, special_tokens: Mapping[str, str], controls: Controls, marker: str = ""
    ) -> None:
        """`marker` spells the control tokens that stand for a picture."""
        self._marker = marker
        self._template, self._special_tokens, self._controls = template, dict(special_tokens), controls
        self.habits = Habits(self._fill)
        self.thinking = Thinking(template, self.habits)

    def prepare(
        self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> tuple[list[Fields], dict[str, Any]]:
        """The chat and the variables that the other methods take, in which no text spells a control token."""
        if tools and not (self._template and "tools" in self._template.variables):
            raise DeltaportError("this model's chat template does not take tools")
        given = {**variables, "tools": list(map(_shown, tools)) or None}
        for name, value in given.items():
            require_shallow(value, name)
        labels = (f"Picture {number}: " * bool(variables.get("add_vision_id")) for number in count(1))
        return [self._fields(message, labels) for message in messages], keep_as_text(given, self._controls.all)

    def write(self, chat: list[Fields], variables: Mapping[str, Any]) -> Draft:
        """The prompt for a new turn, or one that continues the assistant's last message."""
        new_turn = variables.get("add_generation_prompt")
        if new_turn is False:  # A transcript, which keeps its roles.
            return Draft(self._render(chat, variables), Part.PLAIN)
        if not new_turn and chat and chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls"):
            if chat[-1]["content"] or chat[-1].get("reasoning_content"):
                return self._continue(chat, variables)
            chat = chat[:-1]  # A placeholder for the reply.
        text = self.thinking.enforce(self._arranged(chat, variables), variables)
        return Draft(text, self.thinking.first_part(text) if self._template else Part.PLAIN)

    def _continue(self, chat: list[Fields], variables: Mapping[str, Any]) -> Draft:
        """Ends the prompt within the last message, where transformers' `continue_final_message` does."""
        *earlier, last = chat
        thought, answer, reasons = self._unfinished(last)
        reasons = reasons and variables.get("enable_thinking") is not False
        ended = thought + END_OF_THOUGHT if reasons and thought else thought
        last = last | {"content": answer + END_OF_ANSWER, "reasoning_content": ended}
        whole = self._arranged([*earlier, last], {**variables, "add_generation_prompt": False})
        text, found, after = whole.rpartition(END_OF_ANSWER.strip())
        if not found:
            raise DeltaportError("the chat template leaves out the assistant's last message, so it cannot be continued")
        if reasons:
            before, found, after = text.rpartition(END_OF_THOUGHT.strip())
            return Draft(_trimmed(before, after) if found else without_reasoning(text) + OPEN + thought, Part.REASONING)
        if answer:
            text, answer = _trimmed(text, after), _trimmed(answer, after)
        start = len(text) - common_start(text[::-1], answer[::-1])
        text, begun = self.thinking.before_answer(text[:start], thought) + text[start:], text[start:]
        return Draft(text, Part.ANSWER if self._template else Part.PLAIN, begun.replace(BREAK, ""))

    def _unfinished(self, message: Fields) -> tuple[str, str, bool]:
        """The message's reasoning and its answer, and whether it ends within the reasoning."""
        thought, answer = message.get("reasoning_content", ""), message["content"]
        if not self.thinking.tagged and not answer:
            raise DeltaportError("this model's chat template does not provide for reasoning that could be continued")
        if thought or not self.thinking.tagged or not (answer.lstrip().startswith(THINK) or END_THINK in answer):
            return thought, answer, not answer
        thought, closed, answer = answer.lstrip().removeprefix(THINK).lstrip("\n").partition(END_THINK)
        return thought.rstrip("\n") if closed else thought, answer.lstrip("\n"), not closed

    def _fields(self, message: Message, labels: Iterator[str]) -> Fields:
        fields = {"content": ""} | message.model_dump(exclude_none=True, exclude={"pictures"})
        if message.role == "assistant":  # Its tags are the model's own markup, which the template may look for.
            return spell_calls(keep_as_text(fields, self._controls.special), self.habits)
        places = [0, *sorted(shown.at for shown in message.pictures or ()), None]
        fields["content"] = [fields["content"][start:end] for start, end in pairwise(places)]
        if self.thinking.takes_commands:
            fields = keep_as_text(fields, INSIDE_WORD)
        fields = keep_as_text(fields, self._controls.all)
        first, *others = fields["content"]
        return fields | {"content": first + "".join(next(labels) + self._marker + text for text in others)}

    def _arranged(self, chat: list[Fields], variables: Mapping[str, Any]) -> str:
        return self._render(arrange_roles(chat, self.habits, with_tools=bool(variables["tools"])), variables)

    def _render(self, chat: list[Fields], variables: Mapping[str, Any]) -> str:
        return self.habits.render([turn for message in chat for turn in split_calls(message, self.habits)], variables)

    def _fill(self, chat: list[Fields], variables: Mapping[str, Any]) -> str:
        if not self._template:
            return "".join(message["content"] for message in chat)
        defaults = {"add_generation_prompt": True, "documents": None, **self._special_tokens}
        return self._template.render({**defaults, **variables, "messages": chat})


def _shown(tool: Tool) -> Tool:
    """A template prints a tool key by key. What the model is to know of a grammar stands in the parameters."""
    return {key: value for key, value in tool.items() if key != "grammar"} if isinstance(tool, Mapping) else tool


def _trimmed(text: str, after: str) -> str:
    """`text` without its last white space, if the template took away the space that `after` started with."""
    return text if after.startswith(" ") else text.rstrip()
