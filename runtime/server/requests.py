"""OpenAI's requests, and the calls of `Model` that they stand for. What the model cannot honour is refused."""

from abc import abstractmethod
from itertools import takewhile
from threading import Event
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from runtime.errors import DeltaportError, describe
from runtime.model import Model, SamplingOptions
from runtime.reply import Reply
from runtime.server.errors import ApiError
from runtime.text.messages import Message

NEUTRAL: dict[str, JsonValue] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "store": False,
}
"""Options that are not implemented, each with the value that asks for nothing. Many clients always send these."""
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
"""Options that have no bearing on a reply."""

StopString = Annotated[str, Field(min_length=1, max_length=256)]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = False
    include_obfuscation: Literal[False] | None = False


class FunctionSpec(BaseModel):
    name: str = Field(min_length=1)
    parameters: dict[str, JsonValue] | None = None
    strict: bool | None = False


class ToolSpec(BaseModel):
    type: Literal["function"]
    function: FunctionSpec


class Common(Strict):
    model: str = ""
    """There is one model, and any name means it."""
    max_tokens: int | None = Field(None, ge=1)
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    @classmethod
    def parse(cls, fields: object) -> Self:
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        given = {name: value for name, value in fields.items() if value is not None and name not in LABELS}
        for name in sorted(given.keys() - cls.model_fields.keys()):
            value = given.pop(name)
            # In a completion, "logprobs": 0 asks for those of the chosen tokens.
            if name not in NEUTRAL or value != NEUTRAL[name] or (name == "logprobs" and value is not False):
                but = ", except at its default" if name in NEUTRAL else ""
                raise ApiError(400, f"this server does not support {name}{but}", "unsupported_parameter", name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise ApiError(400, describe(error), param=next(map(str, error.errors()[0]["loc"]), None)) from None

    @abstractmethod
    def start(self, model: Model, cancel: Event) -> Reply: ...

    @property
    def sampling(self) -> dict[str, Any]:
        return self.model_dump(include=set(SamplingOptions.__annotations__))


class CompletionRequest(Common):
    prompt: str | list[int] | Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=1)]
    max_tokens: int = Field(16, ge=1)

    def start(self, model: Model, cancel: Event) -> Reply:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            [prompt] = prompt
        return model.complete(prompt, self.max_tokens, stop=self.stop, cancel=cancel, **self.sampling)


class ChatRequest(Common):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, JsonValue]] = []
    """Kept as they were sent, since the template prints them key by key."""
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    reasoning_budget: int | None = Field(None, ge=0)
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(ToolSpec.model_validate(tool).function.strict for tool in self.tools):
            raise ValueError("this server does not support strict tools: it cannot hold arguments to a schema")
        if not isinstance(self.chat_template_kwargs.get("enable_thinking", False), bool):
            raise ValueError("enable_thinking must be true or false")
        if len(self._wishes_to_think) > 1:
            raise ValueError("enable_thinking and reasoning_effort contradict each other")
        return self

    @property
    def _wishes_to_think(self) -> set[bool]:
        effort = self.reasoning_effort and self.reasoning_effort != "none"
        wishes = (effort, self.enable_thinking, self.chat_template_kwargs.get("enable_thinking"))
        return {wish for wish in wishes if isinstance(wish, bool)}

    def start(self, model: Model, cancel: Event) -> Reply:
        if not (template := model.tokenizer.template):
            raise DeltaportError("this model has no chat template. Use /v1/completions")
        variables = {name: value for name, value in self.chat_template_kwargs.items() if name != "enable_thinking"}
        if self.reasoning_effort not in (None, "none") and "reasoning_effort" in template.variables:
            variables["reasoning_effort"] = self.reasoning_effort
        return model.chat(
            _with_one_system_prompt(self.messages),
            self.max_completion_tokens or self.max_tokens,
            think=next(iter(self._wishes_to_think), None),
            reasoning_budget=self.reasoning_budget,
            tools=self.tools if self.tool_choice == "auto" else None,
            parallel_tool_calls=self.parallel_tool_calls,
            stop=self.stop,
            template_variables=variables,
            cancel=cancel,
            **self.sampling,
        )


def _with_one_system_prompt(messages: list[Message]) -> list[Message]:
    """Clients open with several system and developer messages, and Qwen's templates take one."""
    leading = [message.content or "" for message in takewhile(lambda message: message.role == "system", messages)]
    if len(leading) < 2:
        return messages
    return [Message(role="system", content="\n\n".join(leading)), *messages[len(leading) :]]
