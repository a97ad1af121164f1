"""The body of a Messages request."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from runtime.server.dialects.base import Body
from runtime.server.dialects.fields import Fields, Item, Stop, of_types
from runtime.server.dialects.history import function_tool, named_choice
from runtime.server.dialects.messages.blocks import Texts, Turn, read_history
from runtime.server.dialects.messages.writer import MessagesWriter
from runtime.server.limits import MAX_MESSAGES, MAX_TOOLS, at_most
from runtime.server.request import Effort, Json, Many


class Tool(Item):
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json
    input_examples: Many[Json] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return function_tool(self.name, self.description, self.input_schema | examples, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("needs the name of the tool")
        return self

    @property
    def choice(self) -> str | Json:
        others: dict[str, str | Json] = {"any": "required", "tool": named_choice(self.name)}
        return others.get(self.type, self.type)


class Thinking(Fields):
    IDLE = {"display"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)


class Format(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")

    @property
    def response_format(self) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "output", "schema": self.json_schema}}


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class ContextManagement(Fields):
    """Clearing old reasoning is what the template does or leaves, as the model was trained."""

    edits: Annotated[Many[Json], of_types("clear_thinking_20251015")] = []


class MessagesBody(Body):
    IDLE = {
        *("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"),
        *("fallbacks", "user_profile_id", "workspace_id"),
    }
    NEUTRAL = {"mcp_servers": []}

    messages: Annotated[Many[Turn], Field(min_length=1), at_most(MAX_MESSAGES)]
    system: Texts = []
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stop = []
    tools: Annotated[Many[Tool], of_types("custom", default="custom"), at_most(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    context_management: ContextManagement = ContextManagement()

    def translate(self) -> Json:
        thinks, output = self.thinking.type != "disabled", self.output_config.format or self.output_format
        return {
            "messages": read_history(self.system, self.messages),
            "tools": [tool.as_function() for tool in self.tools],
            "tool_choice": self.tool_choice.choice,
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": output and output.response_format,
            "think_if_able": thinks,
            "effort": self.output_config.effort if thinks else "none",
            "reasoning_budget": self.thinking.budget_tokens,
            "options": self.options() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences},
        }

    def writer(self, model_name: str) -> MessagesWriter:
        return MessagesWriter(model_name)
