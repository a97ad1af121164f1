"""Chat messages. They are read from OpenAI's form, which is also what chat templates expect."""

import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from runtime.errors import DeltaportError, describe

Tool = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}"""


class Lenient(BaseModel):
    """Clients send a reply back as they got it, often as an object, and with bookkeeping fields of their own."""

    model_config = ConfigDict(frozen=True, extra="ignore", from_attributes=True)


class Function(Lenient):
    name: str = Field(min_length=1)
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: object) -> object:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments


class ToolCall(Lenient):
    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    type: Literal["function"] = "function"
    function: Function


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class Message(Lenient):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _rename(cls, role: object) -> object:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _join(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        try:
            return "".join(TextPart.model_validate(part).text for part in content)
        except ValidationError:
            raise ValueError('the model reads only parts of the form {"type": "text", "text": ...}') from None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


Messages = Iterable[Message | Mapping[str, Any]]
_MESSAGES = TypeAdapter(list[Message])


def read_messages(messages: Messages) -> list[Message]:
    try:
        return _MESSAGES.validate_python(messages)
    except ValidationError as error:
        raise DeltaportError(f"the messages are not valid: {describe(error)}") from None
