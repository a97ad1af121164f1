"""Bodies that are broken or past a limit, and the log."""

import json
import logging
import re

import pytest
from anthropic.types import ErrorResponse
from hypothesis import given
from hypothesis import strategies as st
from openai.types import ErrorObject

from runtime.server import limits
from runtime.server.errors import ApiError
from tests.runtime.scripted import WEATHER, scripted_model, serving, user
from tests.runtime.server.wire import BODIES, CHAT, MESSAGES, RESPONSES, call, stream, strictly

COMPLETIONS = "/v1/completions"


def message_of(path, body):
    if path.startswith(MESSAGES):
        return strictly(ErrorResponse, body).error.message
    return strictly(ErrorObject, body["error"]).message


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"body": b"{"}, 400),
        ({"body": b"[]"}, 400),
        ({"body": b"{}"}, 400),
        ({"body": b"[" * 900}, 400),
        ({"body": b'{"model": "\xe9"}'}, 400),
        ({"body": b'{"model": "\\ud83d"}'}, 400),
        ({"body": b"", "headers": {"Content-Length": str(limits.MAX_BODY + 1)}}, 413),
        ({"headers": {"Host": "example.test"}}, 403),
        ({"method": "GET"}, 405),
    ],
)
def test_errors_have_the_dialects_shape(url, path, options, status):
    got, body = call(url, path=path, **options)
    assert got == status
    assert message_of(path, body)


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/responses/resp_1", "/v1/messages/batches"])
def test_an_unknown_path_is_named(url, path):
    status, body = call(url, path=path)
    assert (status, message_of(path, body)) == (404, f"POST {path}: Not Found")


def test_a_body_of_unstated_length_is_bounded_too():
    with serving(scripted_model(), max_body=1000) as url:
        assert call(url, b"3e9\r\n" + b" " * 1001 + b"\r\n", {"Transfer-Encoding": "chunked"})[0] == 413


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def calling(*arguments):
    calls = [{"id": "1", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"messages": [user("Hi"), {"role": "assistant", "tool_calls": calls}, user("Hi")]}


HUGE_SCHEMA = {"description": "x" * limits.MAX_SCHEMA}
PAST_LIMITS = {
    "1.3 million messages": (CHAT, lambda: b'{"messages":[' + b"{}," * 1_300_000 + b"{}]}", "300,000 JSON values"),
    "messages": (CHAT, lambda: {"messages": [{}] * 10_001}, "limit is 10,000"),
    "items": (RESPONSES, lambda: {"input": [{}] * 10_001}, "limit is 10,000"),
    "turns": (MESSAGES, lambda: {"messages": [{}] * 10_001}, "limit is 10,000"),
    "results": (
        MESSAGES,
        lambda: {"messages": [user([{"type": "tool_result", "tool_use_id": "1"}] * 10_001)]},
        "limit is 10,000",
    ),
    "bad messages": (CHAT, lambda: {"messages": [{}] * 10_000}, "messages.0.role"),
    "bad parts": (MESSAGES, lambda: {"messages": [user([1] * 200_000)]}, "messages.0.content.0"),
    "bad tokens": (COMPLETIONS, lambda: {"prompt": [1] + [None] * 200_000}, "prompt"),
    "unknown fields": (CHAT, lambda: dict.fromkeys(map(str, range(20_000)), 1), "limit is 200"),
    "a long name": (CHAT, lambda: {"x" * 1_000_000: 1}, "does not support xxx"),
    "a long value": (RESPONSES, lambda: {"tools": [{"type": "x" * 1_000_000}]}, "of type xxx"),
    "tools": (CHAT, lambda: {"tools": [WEATHER] * 513}, "limit is 512"),
    "a tool's schema": (MESSAGES, lambda: {"tools": [{"name": "f", "input_schema": HUGE_SCHEMA}]}, "262,144 bytes"),
    "a format's schema": (
        RESPONSES,
        lambda: {"text": {"format": {"type": "json_schema", "schema": HUGE_SCHEMA}}},
        "262,144 bytes",
    ),
    "choices": (CHAT, lambda: {"n": 17}, "n: .* 16"),
    "stop strings": (MESSAGES, lambda: {"stop_sequences": ["a"] * 17}, "limit is 16"),
    "deep objects": (CHAT, lambda: calling(json.loads(nested(101))), "100 deep"),
    "deep arguments": (CHAT, lambda: calling(nested(5000)), "100 deep"),
    "deep arguments of an item": (
        RESPONSES,
        lambda: {"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "[" * 5000}]},
        "100 deep",
    ),
    "wide arguments": (CHAT, lambda: calling(*['{"a":[' + "{}," * 100_000 + "{}]}"] * 2), "300,000 JSON values"),
}


@pytest.mark.parametrize("case", PAST_LIMITS)
def test_a_request_past_a_limit_gets_a_short_refusal(url, case):
    path, make, cause = PAST_LIMITS[case]
    status, body = call(url, make(), path=path)
    assert status == 400
    assert re.search(cause, message_of(path, body))
    assert len(json.dumps(body)) < 1300


def test_the_limits_suit_the_longest_prompts():
    with serving(scripted_model(context=2**18 + 1)) as url:
        status, body = call(url, {"prompt": [97] * 2**18}, path=COMPLETIONS)
        assert (status, body["usage"]["prompt_tokens"]) == (200, 2**18)
        assert call(url, {"messages": [user('{"a": [[[\\",' * 15_000)]})[0] == 200  # Marks in strings do not count.


LEAVES = st.none() | st.integers() | st.text('[]{},"\\aé')
KEYS = st.text('[]{},"\\')


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(value):
    def depth(value):
        inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
        return 0 if inner is None else 1 + max(map(depth, inner), default=0)

    room = limits.MAX_DEPTH - depth(value)
    text = f"{'[' * room}{json.dumps(value)}{']' * room}".encode()
    limits.check_json("it", [text])
    with pytest.raises(ApiError, match="100 deep"):
        limits.check_json("it", [b"[" + text + b"]"])


def test_each_request_has_one_line_in_the_log_and_its_text_has_none(caplog):
    def script(prompt):
        yield "secret answer"
        if "crash" in prompt:
            raise KeyError(prompt)

    with caplog.at_level(logging.INFO), serving(scripted_model(script)) as url:
        _, whole = call(url, {"messages": [user("secret")]})
        stream(url, {"input": "secret"}, RESPONSES)
        call(url, {"secret": 1, "messages": [user("secret")]}, path=f"{CHAT}?key=secret")
        assert call(url, {"messages": [user("secret crash")]})[0] == 500
        assert stream(url, {"messages": [user("secret crash")]}, MESSAGES)[-1]["type"] == "error"
        call(url, b"", path="/a%0Ab", method="GET")
    assert not re.search("secret", caplog.text)
    lines = [record.message for record in caplog.records if record.name == "runtime.server.log"]
    patterns = [
        f"POST {CHAT} 200 .*s prompt={whole['usage']['prompt_tokens']} reused=0 generated=13 .* finish=stop",
        f"POST {RESPONSES} 200 .* finish=stop",
        f"POST {CHAT} 400 .* error=unsupported_parameter",
        f"POST {CHAT} 500 .* error=500",
        f"POST {MESSAGES} 200 .* error=500",
        "GET /a%0Ab 404 .*",
    ]
    assert all(re.fullmatch(pattern, line) for pattern, line in zip(patterns, lines, strict=True)), lines
