"""Each dialect's way of asking for a tool or a format, on the trained model."""

import json

import pytest

from tests.runtime.scripted import WEATHER, user
from tests.runtime.server.wire import CHAT, MESSAGES, RESPONSES, call

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Qx", "Zv"]}},
    "required": ["city"],
    "additionalProperties": False,
}
VALID = [{"city": "Qx"}, {"city": "Zv"}]
PLAIN = {"name": "get_weather", "description": WEATHER["function"]["description"]}
TOOLS = {
    CHAT: lambda **more: {"type": "function", "function": PLAIN | {"parameters": SCHEMA} | more},
    RESPONSES: lambda **more: {"type": "function"} | PLAIN | {"parameters": SCHEMA} | more,
    MESSAGES: lambda **more: PLAIN | {"input_schema": SCHEMA} | more,
}


def ask(url, path, question, **options):
    """The answer's text, and its calls."""
    asked = (
        {"input": question, "reasoning": {"effort": "none"}} if path == RESPONSES else {"messages": [user(question)]}
    )
    status, body = call(url, asked | options | {"temperature": 0}, path=path)
    assert status == 200, body
    if path == CHAT:
        message = body["choices"][0]["message"]
        calls = [each["function"] for each in message.get("tool_calls", [])]
        return message["content"] or "", [(each["name"], json.loads(each["arguments"])) for each in calls]
    if path == RESPONSES:
        text = "".join(item["content"][0]["text"] for item in body["output"] if item["type"] == "message")
        return text, [(item["name"], json.loads(item["arguments"])) for item in body["output"] if "call_id" in item]
    text = "".join(block.get("text", "") for block in body["content"])
    return text, [(block["name"], block["input"]) for block in body["content"] if block["type"] == "tool_use"]


@pytest.mark.parametrize("path", TOOLS)
def test_a_strict_tool_gets_arguments_that_fit(tiny_url, path):
    _, [(_, arguments)] = ask(tiny_url, path, "What is the weather in Paris?", tools=[TOOLS[path](strict=True)])
    assert arguments in VALID


@pytest.mark.parametrize(
    ("path", "choice", "name"),
    [
        (CHAT, "required", None),
        (RESPONSES, "required", None),
        (MESSAGES, {"type": "any"}, None),
        (CHAT, {"type": "function", "function": {"name": "other"}}, "other"),
        (RESPONSES, {"type": "function", "name": "other"}, "other"),
        (MESSAGES, {"type": "tool", "name": "other"}, "other"),
    ],
)
def test_a_call_can_be_demanded(tiny_url, path, choice, name):
    tools = [TOOLS[path](), TOOLS[path](name="other")]
    _, [(called, arguments), *_] = ask(tiny_url, path, "My code is 48213.", tools=tools, tool_choice=choice)
    assert arguments in VALID
    assert name in (None, called)


@pytest.mark.parametrize(("path", "choice"), [(CHAT, "none"), (RESPONSES, "none"), (MESSAGES, {"type": "none"})])
def test_calls_can_be_ruled_out(tiny_url, path, choice):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 60}
    text, calls = ask(
        tiny_url, path, "What is the weather in Paris?", tools=[TOOLS[path]()], tool_choice=choice, **limit
    )
    assert (calls, "<tool_call>" in text) == ([], False)


@pytest.mark.parametrize(
    ("path", "asking"),
    [
        (CHAT, lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        (RESPONSES, lambda schema: {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}),
        (MESSAGES, lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
    ],
)
def test_an_answer_has_its_format_or_the_keyword_is_refused(tiny_url, path, asking):
    assert json.loads(ask(tiny_url, path, "What is violin?", **asking(SCHEMA))[0]) in VALID
    status, body = call(tiny_url, asking({"type": "array", "contains": {"const": 1}}), path=path)
    assert status == 400
    assert "contains" in body["error"]["message"]
