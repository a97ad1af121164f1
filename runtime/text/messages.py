"""Chat messages. They are read from OpenAI's form, which is also what chat templates expect."""

import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from runtime.errors import DeltaportError, describe
from runtime.text.pictures import Picture

Tool = Mapping[str, Any]
"""{"type": "function", "function": {"name": ..., "description": ..., "parameters": a JSON schema}}"""
MAX_DEPTH = 128
"""The deepest nesting of arguments, tools and template variables. Templates and validators recurse through them."""
ROLES = {"developer": "system", "function": "tool"}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
THOUGHT_PARTS = {"reasoning": "reasoning", "thinking": "thinking"}
"""The types of a content's parts, each with the field that holds its text."""
PICTURE_PARTS = {"image_url": "image_url", "input_image": "image_url", "image": "image"}
_OWN = "paths"


class TooDeep(DeltaportError, ValueError):
    """As a ValueError, it gets its place in a message from pydantic."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} cannot be nested more than {MAX_DEPTH} deep")


class Lenient(BaseModel):
    """Clients send a reply back as they got it, often as an object, and with bookkeeping fields of their own."""

    model_config = ConfigDict(frozen=True, extra="ignore", from_attributes=True)


class Function(Lenient):
    name: str = Field(min_length=1)
    arguments: dict[str, JsonValue] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, arguments: object) -> object:
        """Templates need an object. Whatever else an earlier call had becomes its one argument, as it was written."""
        try:
            parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            parsed = arguments
        except RecursionError:
            raise TooDeep("arguments") from None
        require_shallow(parsed, "arguments")
        if parsed is None:
            return {}
        return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}


class ToolCall(Lenient):
    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(12)}")
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, call: object) -> object:
        return {name: value for name in cls.model_fields if (value := _get(call, name)) is not None}


class Shown(Lenient):
    """A picture in a message."""

    at: NonNegativeInt = 0
    """How many characters of the content come before it."""
    picture: Annotated[
        Picture,
        PlainValidator(lambda source, info: Picture.of(source, paths=info.context == _OWN)),
        PlainSerializer(lambda picture: picture.url, str),
    ]


class Message(Lenient):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    pictures: Annotated[list[Shown], Field(fail_fast=True)] | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _translate(cls, message: object) -> object:
        """Reads the other spellings that clients have for the same things."""
        fields = {name: value for name in cls.model_fields if (value := _get(message, name)) is not None}
        if not isinstance(role := fields.get("role"), str):
            return message
        if _get(message, "audio"):
            raise ValueError("the model reads no audio")
        fields["role"] = ROLES.get(role, role)
        thought = fields.get("reasoning_content") or _get(message, "reasoning") or _get(message, "thinking")
        if isinstance(parts := fields.get("content"), list | tuple):
            fields["content"], in_parts, pictures = _read_parts(parts, may_reason=role == "assistant")
            fields["pictures"] = pictures or fields.get("pictures")
            thought = thought or in_parts
        if thought:
            fields["reasoning_content"] = thought
        if refusal := _get(message, "refusal"):
            fields["content"] = f"{fields['content']}\n{refusal}" if fields.get("content") else refusal
        if (function := _get(message, "function_call")) and not fields.get("tool_calls"):
            fields["tool_calls"] = [{"function": function}]
        if fields["role"] == "tool" and _get(message, "content", "") is None:  # The tool returned nothing.
            fields["content"] = ""
        return fields

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        if self.pictures and self.role not in ("user", "tool"):
            raise ValueError("only a user's or a tool's message can hold a picture")
        return self


Messages = Iterable[Message | Mapping[str, Any]]
_MESSAGES = TypeAdapter[list[Message]](Annotated[list[Message], Field(fail_fast=True)])


def read_messages(messages: Messages) -> list[Message]:
    """From this program's own code, where a string may be a picture's path. It may not in any other validation."""
    try:
        return _MESSAGES.validate_python(messages, context=_OWN)
    except ValidationError as error:
        raise DeltaportError(f"the messages are not valid: {describe(error)}") from None


def require_shallow(value: object, name: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        if not nests:
            return
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, Mapping) else nest)]
    raise TooDeep(name)


def _read_parts(parts: Iterable[object], may_reason: bool) -> tuple[str, str, list[dict[str, object]]]:
    """The text, the reasoning and the pictures in a content's parts. Nothing stands between a picture and a text."""
    texts, thoughts, pictures = list[str](), list[str](), list[dict[str, object]]()
    names, length, separator = TEXT_PARTS | THOUGHT_PARTS if may_reason else TEXT_PARTS, 0, ""
    for part in parts:
        if (kind := str(_get(part, "type"))) in PICTURE_PARTS:
            source = _get(part, PICTURE_PARTS[kind]) or _get(part, "url") or _get(part, "path")
            pictures.append({"at": length, "picture": _get(source, "url", source)})
            separator = ""
            continue
        text = _get(part, names[kind], _get(part, "text")) if kind in names else part
        if not isinstance(text, str):
            refused = "no video, and " * ("video" in kind)
            raise ValueError(f"the model reads {refused}only parts of the types text and image_url")
        if kind in THOUGHT_PARTS:
            thoughts.append(text)
        else:
            texts.append(separator + text)
            length, separator = length + len(texts[-1]), "\n"
    return "".join(texts), "\n".join(thoughts), pictures


def _get(source: object, name: str, default: object = None) -> Any:
    return source.get(name, default) if isinstance(source, Mapping) else getattr(source, name, default)
