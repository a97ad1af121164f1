"""Requests as they go over the wire, and answers held strictly to the official clients' types."""

import json
import threading
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlsplit

import anthropic
import openai
from pydantic import TypeAdapter

from runtime import DeltaportError
from tests.runtime.scripted import CALL, PATIENCE, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": [user("Hi")]},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": [user("Hi")], "max_tokens": 1000},
}
GREETING = "Ça va 😀 bien."
_CALLS = [{"id": id, "function": {"name": "get_weather", "arguments": '{"city": "A"}'}} for id in "12"]
TOOL_CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Weather?"),
    {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": _CALLS},
    {"role": "tool", "tool_call_id": "1", "content": "warm"},
    {"role": "tool", "tool_call_id": "2", "content": "cold"},
]
_adapter = cache(TypeAdapter)


def script(prompt):
    if prompt.endswith("<think>\n"):
        yield "Hm.\n</think>\n\n"
    yield f"{CALL}\n{CALL}" if "get_weather" in prompt else GREETING
    if "Fail" in prompt:
        raise DeltaportError("the GPU was lost")


class Gate:
    """A script that holds the model in the middle of a reply until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, prompt):
        yield "Wait"
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        yield " for it."


def openai_client(url, api_key="none"):
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=PATIENCE)


def anthropic_client(url, api_key="none"):
    return anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=api_key, max_retries=0, timeout=PATIENCE)


def send(url, body=None, headers=None, path=CHAT, method="POST"):
    """Sends a request and leaves the connection open. A dictionary adds to a valid body."""
    if body is None or isinstance(body, dict):
        body = json.dumps(BODIES.get(path, {}) | (body or {}))
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    connection.request(method, path, body, headers or {})
    return closing(connection)


def call(*arguments, **options):
    with send(*arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def events(response):
    """Each named event must have the name of its type."""
    name = None
    for line in response:
        field, _, value = line.decode().rstrip("\n").partition(": ")
        if field == "event":
            name = value
        elif field == "data" and value != "[DONE]":
            event = json.loads(value)
            assert event.get("type") == name
            yield event


def stream(url, body, path):
    with send(url, body | {"stream": True}, path=path) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return list(events(response))


def strictly(kind, value):
    """The clients themselves check nothing. This refuses a field that is missing, unknown or of another type."""
    return _adapter(kind).validate_json(json.dumps(value), strict=True, extra="forbid")
