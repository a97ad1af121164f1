"""The items of a Responses request's input."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from runtime.server.dialects.fields import Item, of_types, text_as
from runtime.server.dialects.history import History, picture
from runtime.server.dialects.responses.tools import Tools, full_name
from runtime.server.limits import MAX_MESSAGES, at_most
from runtime.server.request import Json, Many
from runtime.text.tools.custom import INPUT


class Text(Item):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Words(Text):
    type: Literal["input_text", "output_text", "text", "refusal"]

    @property
    def part(self) -> str:
        return self.text


class Image(Item):
    type: Literal["input_image"]
    image_url: str

    @property
    def part(self) -> Json:
        return picture(self.image_url)


Content = Annotated[
    Many[Annotated[Words | Image, Field(discriminator="type")]],
    of_types("input_text", "output_text", "text", "refusal", "input_image"),
    text_as("input_text"),
]


class Said(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Item):
    type: Literal["reasoning"]
    content: Many[Text] | None = None
    summary: Many[Text] | None = None


class Call(Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(Call):
    type: Literal["custom_tool_call"]
    input: str


class Output(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content


class MoreTools(Item):
    type: Literal["additional_tools"]
    tools: Tools


InputItem = Annotated[Said | Reasoning | FunctionCall | CustomCall | Output | MoreTools, Field(discriminator="type")]
Input = Annotated[
    Many[InputItem],
    of_types(
        *("message", "reasoning", "additional_tools"),
        *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
        default="message",
    ),
    at_most(MAX_MESSAGES),
    BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
]


def read_history(instructions: str | None, items: list[InputItem]) -> list[Json]:
    history = History()
    if instructions:
        history.say("system", [instructions])
    for item in items:
        match item:
            case Said():
                history.say(item.role, [each.part for each in item.content])
            case Reasoning():
                for part in item.content or item.summary or ():
                    history.reason(part.text)
            case FunctionCall():
                history.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
            case CustomCall():
                history.call(item.call_id, full_name(item.namespace, item.name), {INPUT: item.input})
            case Output():
                history.result(item.call_id, [each.part for each in item.output])
    return history.messages
