"""The Responses API."""

import json
import re

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.runtime.scripted import CALL, WEATHER, scripted_model, serving, user
from tests.runtime.server.wire import CHAT, GREETING, RESPONSES, TOOL_CHAT, call, openai_client, stream, strictly

TOOL = {"type": "function", **WEATHER["function"]}
ORDER = re.compile(
    r"created in_progress (output_item.added "
    r"(content_part.added (\w+_text.delta )+\w+_text.done content_part.done|\w+.delta \w+.done) "
    r"output_item.done )+(completed|incomplete)"
)


def both(url, body):
    """The whole response, once its stream has proved valid, in order and the same."""
    status, whole = call(url, body, path=RESPONSES)
    assert status == 200, whole
    response = strictly(Response, whole)
    events = [strictly(ResponseStreamEvent, event) for event in stream(url, body, RESPONSES)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert ORDER.fullmatch(" ".join(event.type.removeprefix("response.") for event in events))
    final = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert {event.output_index for event in own} == {index}
        assert "".join(getattr(event, "delta", "") for event in own) == said(item)
    assert (list(map(said, final.output)), final.status) == (list(map(said, response.output)), response.status)
    return response


def said(item):
    return getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text


@pytest.mark.parametrize(
    ("options", "output", "status"),
    [
        ({}, [("message", GREETING)], "completed"),
        ({"max_output_tokens": 3}, [("message", "Ça")], "incomplete"),
        ({"reasoning": {"effort": "high"}}, [("reasoning", "Hm."), ("message", GREETING)], "completed"),
        ({"reasoning": {"effort": "low"}, "max_output_tokens": 2}, [("reasoning", "Hm")], "incomplete"),
        ({"tools": [TOOL]}, [("function_call", '{"city": "Paris"}')] * 2, "completed"),
        ({"tools": [TOOL], "parallel_tool_calls": False}, [("function_call", '{"city": "Paris"}')], "completed"),
    ],
)
def test_streamed_and_whole_responses_agree(url, options, output, status):
    response = both(url, options)
    assert ([(item.type, said(item)) for item in response.output], response.status) == (output, status)
    assert (response.incomplete_details is not None) == (status == "incomplete")


def test_an_empty_reply_is_an_empty_message():
    with serving(scripted_model("")) as url:
        assert [item.type for item in both(url, {}).output] == ["message"]


def test_usage_and_the_count_agree(url):
    client, options = openai_client(url), {"model": "any", "input": "Hi", "reasoning": {"effort": "low"}}
    usage = client.responses.create(**options).usage
    assert usage.input_tokens == client.responses.input_tokens.count(**options).input_tokens
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


def test_logprobs_spell_the_text(url):
    [message] = both(url, {"include": ["message.output_text.logprobs"], "top_logprobs": 2}).output
    logprobs = message.content[0].logprobs
    assert b"".join(bytes(each.bytes) for each in logprobs).decode() == GREETING
    assert {len(each.top_logprobs) for each in logprobs} == {2}


def test_items_make_the_prompt_of_the_same_chat(tiny_checkpoint):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        *({"type": "function_call", "call_id": id, "name": "get_weather", "arguments": '{"city": "A"}'} for id in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "warm"},
        {"type": "function_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "cold"}]},
    ]
    with serving(model := scripted_model(template=(tiny_checkpoint / "chat_template.jinja").read_text("utf-8"))) as url:
        assert call(url, {"instructions": "Be brief.", "input": items, "tools": [TOOL]}, path=RESPONSES)[0] == 200
        assert call(url, {"messages": TOOL_CHAT, "tools": [WEATHER]}, path=CHAT)[0] == 200
    ours, chats = model.decoder.prompts
    assert ours == chats
    assert "Hm." in ours


def test_serves_what_codex_sends():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /[A-Za-z]+/"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    body = {
        "tools": [
            {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [TOOL | {"strict": False}]},
            {"type": "web_search", "external_web_access": False},
        ],
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [patch]},
            {"type": "message", "id": "msg_1", "role": "developer", "content": [{"type": "input_text", "text": "Go."}]},
            user("Hi"),
        ],
        "reasoning": {"summary": "auto", "context": "all_turns"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        **{"store": False, "prompt_cache_key": "1", "client_metadata": {"turn_id": "1"}, "tool_choice": "auto"},
    }
    calls = CALL.replace("get_", "sky__get_") + CALL.replace("get_weather", "patch").replace("city", "input")
    with serving(model := scripted_model(calls)) as url:
        weather, custom = both(url, body).output
        assert (weather.namespace, weather.name) == ("sky", "get_weather")
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "Paris")
        result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Applied."}
        both(url, body | {"input": [*body["input"], weather.to_dict(), custom.to_dict(), result]})
    prompt = model.decoder.prompts[-1]
    expected = ["About the sky.", '"sky__get_weather", "arguments"', '{"input": "Paris"}', "Applied."]
    assert all(part in prompt for part in expected)
    assert prompt.count(grammar["definition"]) == 1
    assert "web_search" not in prompt


def test_allowed_tools_are_the_only_ones_offered(url, model):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "other"}]}
    assert both(url, {"tools": [TOOL, TOOL | {"name": "other"}], "tool_choice": choice}).output_text == GREETING
    assert '"other"' in model.decoder.prompts[-1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id .*stateless"),
        ({"conversation": "conv_1"}, "conversation .*stateless"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [user([{"type": "input_image", "image_url": "x"}])]}, "must be inline"),
        ({"tools": [TOOL], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        (
            {"background": True, "truncation": "auto", "tools": [{"type": "web_search"}, {"type": "mcp"}]},
            r"support tools \(of type mcp, web_search\), background, truncation",
        ),
    ],
)
def test_refuses_what_it_cannot_honour(url, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        openai_client(url).responses.create(model="any", input="Hi", stream=True, extra_body=options)


def test_a_fault_ends_the_stream_with_a_failed_response(url):
    *_, error, last = [strictly(ResponseStreamEvent, event) for event in stream(url, {"input": "Fail"}, RESPONSES)]
    assert (error.type, last.type) == ("error", "response.failed")
    assert error.message == last.response.error.message == "the GPU was lost"


def test_the_official_client_streams_a_tool_loop(tiny_url):
    client, items = openai_client(tiny_url), [user("What is the weather in Paris?")]
    options = {"model": "any", "tools": [TOOL], "temperature": 0, "reasoning": {"effort": "none"}}
    with client.responses.stream(input=items, **options) as events:
        [asked] = events.get_final_response().output
    assert (asked.name, json.loads(asked.arguments)) == ("get_weather", {"city": "Paris"})
    items += [asked, {"type": "function_call_output", "call_id": asked.call_id, "output": '{"celsius": 21}'}]
    with client.responses.stream(input=items, **options) as events:
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        final = events.get_final_response()
    assert "".join(deltas) == final.output_text == "It is 21 degrees in Paris."
    assert final.usage.input_tokens_details.cached_tokens > final.usage.input_tokens / 2
