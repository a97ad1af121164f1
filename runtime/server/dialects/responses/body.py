"""The body of a Responses request."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, field_validator

from runtime.server.dialects.base import Body
from runtime.server.dialects.choices import OPENAI_LABELS
from runtime.server.dialects.fields import Fields, Item, of_types, unsupported
from runtime.server.dialects.history import named_choice, narrowed
from runtime.server.dialects.responses.items import Input, MoreTools, read_history
from runtime.server.dialects.responses.tools import Member, Tools, full_name, members
from runtime.server.dialects.responses.writer import ResponsesWriter
from runtime.server.limits import MAX_TOOLS, at_most
from runtime.server.request import Effort, Json, Many

ECHOED = {
    *("instructions", "max_output_tokens", "reasoning", "temperature", "text", "top_p"),
    *("parallel_tool_calls", "tool_choice", "tools"),
}
"""What a Response repeats of its request."""


class ReasoningOptions(Fields):
    IDLE = {"context", "generate_summary", "summary"}
    NEUTRAL = {"mode": "standard"}

    effort: Effort | None = None


class TextOptions(Fields):
    IDLE = {"verbosity"}

    format: Json = {"type": "text"}

    @property
    def response_format(self) -> Json:
        if self.format.get("type") != "json_schema":
            return self.format
        details = {key: value for key, value in self.format.items() if key != "type"}
        return {"type": "json_schema", "json_schema": details}


class Named(Item):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = Field(None, exclude=True)

    @property
    def choice(self) -> Json:
        return named_choice(full_name(self.namespace, self.name))


class Allowed(Item):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Many[Named], of_types("function", "custom"), at_most(MAX_TOOLS)]


class ResponsesBody(Body):
    IDLE = OPENAI_LABELS | {"client_metadata", "max_tool_calls", "storage_routing", "stream_options"}
    """`max_tool_calls` counts only calls of hosted tools."""
    NEUTRAL = {"background": False, "context_management": [], "truncation": "disabled"}

    input: Input = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Annotated[Named | Allowed, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Many[str] = []
    top_logprobs: int = 0
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    previous_response_id: None = None
    conversation: None = None

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _stateless(cls, _: object) -> None:
        raise unsupported("it is stateless and stores no responses, so send the whole history as input")

    def translate(self) -> Json:
        tools = [member.tool.as_function(name) for name, member in self._members.items()]
        if isinstance(choice := self.tool_choice, Allowed):
            tools, choice = narrowed(tools, [named.choice for named in choice.tools]), choice.mode
        options = self.model_dump(include={"presence_penalty", "frequency_penalty", "seed", "top_logprobs"})
        options["max_tokens"] = self.max_output_tokens
        options["logprobs"] = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        return {
            "messages": read_history(self.instructions, self.input),
            "tools": tools,
            "tool_choice": choice.choice if isinstance(choice, Named) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.response_format,
            "effort": self.reasoning.effort,
            "options": self.options() | options,
        }

    def writer(self, model_name: str) -> ResponsesWriter:
        return ResponsesWriter(self.model_dump(include=ECHOED) | {"model": model_name}, self._members)

    @cached_property
    def _members(self) -> dict[str, Member]:
        """A tool that the input adds replaces an earlier one of its name."""
        added = [tool for item in self.input if isinstance(item, MoreTools) for tool in item.tools]
        return members([*self.tools, *added])
