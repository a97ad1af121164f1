"""The turns of a Messages request, and their blocks."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from runtime.server.dialects.fields import Item, of_types, text_as
from runtime.server.dialects.history import History, picture
from runtime.server.request import Json, Many

BILLING = "x-anthropic-billing-header:"
"""Starts a system block of Claude Code's that is no prompt. It differs in each request, so no state could be reused."""


class Text(Item):
    type: Literal["text"]
    text: str

    @property
    def part(self) -> str:
        return self.text


class Inline(Item):
    type: Literal["base64"]
    data: str


class Image(Item):
    type: Literal["image"]
    source: Inline

    @property
    def part(self) -> Json:
        return picture(f"data:;base64,{self.source.data}")


Texts = Annotated[Many[Text], of_types("text"), text_as("text")]
Parts = Annotated[
    Many[Annotated[Text | Image, Field(discriminator="type")]], of_types("text", "image"), text_as("text")
]


class Thinking(Item):
    """Its signature is not checked. A redacted block comes from another model, and has nothing to read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Item):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Item):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts | None = None
    is_error: bool | None = False


class Turn(Item):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        Many[Annotated[Text | Image | Thinking | ToolUse | ToolResult, Field(discriminator="type")]],
        of_types("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"),
        text_as("text"),
    ]


def read_history(system: list[Text], turns: list[Turn]) -> list[Json]:
    history = History()
    if instructions := [block.text for block in system if block.text and not block.text.startswith(BILLING)]:
        history.say("system", instructions)
    blocks = [(turn.role, block) for turn in turns for block in turn.content]
    for (role, is_text), run in groupby(blocks, lambda pair: (pair[0], isinstance(pair[1], Text | Image))):
        if is_text:
            history.say(role, [block.part for _, block in run if isinstance(block, Text | Image)])
            continue
        for _, block in run:
            match block:
                case Thinking() if block.thinking:
                    history.reason(block.thinking)
                case ToolUse():
                    history.call(block.id, block.name, block.input)
                case ToolResult():
                    texts = [each.part for each in block.content or ()]
                    history.result(block.tool_use_id, ["Error:", *texts] if block.is_error else texts)
    return history.messages
