"""The one request that every dialect is translated into, and the calls of `Model` that it stands for."""

from collections.abc import Iterator
from threading import Event
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator
from pydantic_core import to_json

from runtime.errors import DeltaportError
from runtime.model import Model
from runtime.reply import Reply
from runtime.server.limits import MAX_MESSAGES, MAX_SCHEMA, MAX_TOOLS, at_most, check_json
from runtime.text.messages import Message
from runtime.text.prompt import Tokenizer

Json = dict[str, Any]
type Many[T] = Annotated[list[T], Field(fail_fast=True)]
"""A list that is validated only up to its first fault."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _small(schema: Json) -> Json:
    if len(to_json(schema)) > MAX_SCHEMA:
        raise ValueError(f"is larger than {MAX_SCHEMA:,} bytes")
    return schema


Schema = Annotated[Json, AfterValidator(_small)]


class Request(BaseModel):
    """Messages, tools and formats have the form of OpenAI's chat completions, which is what `Model` takes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: str | list[int] | None = None
    """Text to continue, in place of a chat."""
    messages: Annotated[Many[Message], at_most(MAX_MESSAGES)] = []
    tools: Annotated[Many[Schema], at_most(MAX_TOOLS)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Schema | None = None
    think: bool | None = None
    think_if_able: bool = False
    """Agents ask every model to reason, so one that cannot simply answers."""
    effort: Effort | None = None
    """Any but "none" implies `think_if_able`."""
    reasoning_budget: int | None = None
    template_variables: Json = {}
    options: Json = {}
    """Keywords that `Model.chat` and `Model.complete` share."""
    choices: int = 1
    stream: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _check_arguments(cls, messages: list[Json]) -> list[Json]:
        """The arguments of a call are JSON within a string, where the body's limits do not reach."""
        check_json("the arguments of earlier calls", _arguments(messages))
        return messages

    def start(self, model: Model, choice: int, cancel: Event) -> Reply:
        options: Json = self.options | {"response_format": self.response_format, "cancel": cancel}
        if options.get("seed") is not None:
            options["seed"] += choice
        if self.prompt is not None:
            return model.complete(self.prompt, **options)
        return model.chat(
            self.messages,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_budget=self.reasoning_budget,
            **self._for_template(model.tokenizer),
            **options,
        )

    def count_tokens(self, tokenizer: Tokenizer) -> int:
        return tokenizer.count(self.messages, **self._for_template(tokenizer))

    def _for_template(self, tokenizer: Tokenizer) -> Json:
        if not tokenizer.template:
            raise DeltaportError("this model has no chat template. Use /v1/completions")
        level = {} if self.effort in (None, "none") else {"reasoning_effort": self.effort}
        unused = self.tool_choice == "none" and not tokenizer.habits.form  # It would refuse them.
        return {
            "think": self._thinks(tokenizer),
            "tools": None if unused else self.tools,
            "template_variables": self.template_variables | level,
        }

    def _thinks(self, tokenizer: Tokenizer) -> bool | None:
        if self.think is not None:
            return self.think
        if self.effort == "none":
            return False
        return True if tokenizer.can_think and (self.effort or self.think_if_able) else None


def _arguments(messages: list[Json]) -> Iterator[bytes]:
    for message in messages:
        for call in calls if isinstance(calls := message.get("tool_calls"), list) else ():
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    yield arguments.encode()
