"""The tools of a Responses request. The model knows only functions, so each becomes one."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from runtime.server.dialects.fields import Item, of_types
from runtime.server.dialects.history import function_tool
from runtime.server.limits import MAX_TOOLS, at_most
from runtime.server.request import Json, Many
from runtime.text.tools.custom import INPUT, require_small


class Function(Item):
    type: Literal["function"]
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_function(self, name: str) -> Json:
        return function_tool(name, self.description, self.parameters, self.strict)


class FreeText(Item):
    type: Literal["text"]


class Grammar(Item):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class Custom(Item):
    """Takes one text, such as a patch."""

    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: Annotated[FreeText | Grammar, Field(discriminator="type")] | None = None

    def as_function(self, name: str) -> Json:
        text = {"type": "string"}
        match self.format:
            case Grammar(syntax="regex", definition=pattern):
                text["pattern"] = f"^(?:{pattern})$"
            case Grammar(definition=grammar):
                text["description"] = f"Plain text in this Lark grammar:\n{grammar}"
        schema = {"type": "object", "properties": {INPUT: text}, "required": [INPUT], "additionalProperties": False}
        tool = function_tool(name, self.description, schema, strict=False)
        if isinstance(self.format, Grammar):
            require_small(name, self.format.definition)  # The limit on a whole tool would not name it.
            tool["grammar"] = self.format.model_dump(include={"syntax", "definition"})
        return tool


Single = Annotated[Function | Custom, Field(discriminator="type")]


class Namespace(Item):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Annotated[Many[Single], of_types("function", "custom"), at_most(MAX_TOOLS)]


def _without_offline_search(tools: object) -> object:
    """Codex always offers a search of the pages that the server has cached. There are none, so it offers nothing."""
    if not isinstance(tools, list):
        return tools
    offline = {"type": "web_search", "external_web_access": False}.items()
    return [tool for tool in tools if not (isinstance(tool, dict) and offline <= tool.items())]


Tool = Annotated[Function | Custom | Namespace, Field(discriminator="type")]
Tools = Annotated[
    Many[Tool],
    of_types("function", "custom", "namespace"),
    BeforeValidator(_without_offline_search),
    at_most(MAX_TOOLS),
]


class Member(NamedTuple):
    """A tool that can be called."""

    namespace: str | None
    tool: Function | Custom


def members(tools: list[Tool]) -> dict[str, Member]:
    """By the name that the model sees. The first tool of a namespace carries its description."""
    found = {}
    for tool in tools:
        if not isinstance(tool, Namespace):
            found[tool.name] = Member(None, tool)
            continue
        for place, member in enumerate(tool.tools):
            if place == 0 and tool.description:
                member = member.model_copy(update={"description": f"{tool.description}\n{member.description or ''}"})
            found[full_name(tool.name, member.name)] = Member(tool.name, member)
    return found


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
