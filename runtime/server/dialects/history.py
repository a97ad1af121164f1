"""Builds histories and tools in the form that `Request` holds."""

from collections.abc import Iterable

from runtime.server.errors import ApiError
from runtime.server.request import Json


class History:
    """What the assistant reasons, says and calls in a row is one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def say(self, role: str, texts: Iterable[str | Json]) -> None:
        if role == "assistant":
            self._turn()["content"] += _parts(texts)
        else:
            self.messages.append({"role": role, "content": _parts(texts)})

    def reason(self, text: str) -> None:
        turn = self._turn()
        turn["reasoning_content"] = "\n\n".join(filter(None, [turn.get("reasoning_content"), text])) or None

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, texts: Iterable[str | Json]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """The template prints this key by key, so it has no key that says nothing."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value}}


def picture(url: str) -> Json:
    """A part to put among a message's texts."""
    return {"type": "image_url", "image_url": {"url": url}}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def narrowed(tools: list[Json], allowed: list[Json]) -> list[Json]:
    """The tools that an `allowed_tools` choice names."""
    names = set(map(_name, allowed))
    if names - set(map(_name, tools)):
        raise ApiError(400, "tool_choice allows a tool that is not among the tools", param="tool_choice")
    return [tool for tool in tools if _name(tool) in names]


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _parts(texts: Iterable[str | Json]) -> list[Json]:
    return [{"type": "text", "text": text} if isinstance(text, str) else text for text in texts]
