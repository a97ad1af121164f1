"""Anthropic's Messages API."""

import re

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, ModelInfo, RawMessageStreamEvent

from tests.runtime.scripted import WEATHER, scripted_model, serving, user
from tests.runtime.server.wire import (
    BODIES,
    CHAT,
    GREETING,
    MESSAGES,
    TOOL_CHAT,
    anthropic_client,
    call,
    stream,
    strictly,
)

HI = {"model": "any", **BODIES[MESSAGES]}
FUNCTION = WEATHER["function"]
TOOL = {"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )+message_delta message_stop"
)
PARIS = ("tool_use", {"city": "Paris"})


def blocks(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, fields[block.type])) for block in message.content]


@pytest.mark.parametrize(
    ("options", "content", "reason"),
    [
        ({}, [("text", GREETING)], "end_turn"),
        ({"max_tokens": 3}, [("text", "Ça")], "max_tokens"),
        ({"stop_sequences": ["x", " bi"]}, [("text", "Ça va 😀")], "stop_sequence"),
        ({"messages": [user("x" * 1972)]}, [("text", "Ça")], "model_context_window_exceeded"),
        ({"thinking": {"type": "adaptive"}}, [("thinking", "Hm."), ("text", GREETING)], "end_turn"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1}}, [("thinking", "H"), ("text", GREETING)], "end_turn"),
        ({"tools": [TOOL], "thinking": {"type": "adaptive"}}, [("thinking", "Hm."), PARIS, PARIS], "tool_use"),
        ({"tools": [TOOL], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, [PARIS], "tool_use"),
    ],
)
def test_streamed_and_whole_messages_agree(url, options, content, reason):
    whole = strictly(Message, call(url, options, path=MESSAGES)[1])
    assert (blocks(whole), whole.stop_reason) == (content, reason)
    assert whole.stop_sequence == (" bi" if reason == "stop_sequence" else None)
    assert ORDER.fullmatch(
        " ".join(strictly(RawMessageStreamEvent, event).type for event in stream(url, options, MESSAGES))
    )
    with anthropic_client(url).messages.stream(**HI | options) as events:
        final = events.get_final_message()
    assert (blocks(final), final.stop_reason, final.usage.to_dict()) == (content, reason, whole.usage.to_dict())
    assert all(block.signature for block in final.content if block.type == "thinking")


def test_counts_tokens_also_beyond_the_context(url):
    client, options = (
        anthropic_client(url),
        {"model": "any", "messages": [user("Hi")], "tools": [TOOL], "system": "Go."},
    )
    counted = client.messages.count_tokens(**options).input_tokens
    assert counted == client.messages.create(**options, max_tokens=1).usage.input_tokens
    options["messages"] = [user("Hi" + "x" * 3000)]
    count = strictly(MessageTokensCount, call(url, options, path=f"{MESSAGES}/count_tokens")[1])
    assert count.input_tokens == counted + 3000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**options, max_tokens=1)


def test_lists_its_model(url):
    client = anthropic_client(url)
    assert [strictly(ModelInfo, card.to_dict(mode="json")).max_input_tokens for card in client.models.list()] == [2000]
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.models.retrieve("other")
    assert strictly(ErrorResponse, caught.value.body).error.type == "not_found_error"


def test_blocks_make_the_prompt_of_the_same_chat(tiny_checkpoint):
    calls = [{"type": "tool_use", "id": id, "name": "get_weather", "input": {"city": "A"}} for id in "12"]
    said = [{"type": "thinking", "thinking": "Hm.", "signature": "abc"}, {"type": "text", "text": "Looking."}, *calls]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": "warm"},
        {"type": "tool_result", "tool_use_id": "2", "content": [{"type": "text", "text": "cold"}]},
    ]
    turns = [user("Weather?"), {"role": "assistant", "content": said}, user(results)]
    with serving(model := scripted_model(template=(tiny_checkpoint / "chat_template.jinja").read_text("utf-8"))) as url:
        assert call(url, {"system": "Be brief.", "messages": turns, "tools": [TOOL]}, path=MESSAGES)[0] == 200
        assert call(url, {"messages": TOOL_CHAT, "tools": [WEATHER], "enable_thinking": False}, path=CHAT)[0] == 200
    ours, chats = model.decoder.prompts
    assert ours == chats
    assert "Hm." in ours


def test_serves_what_coding_agents_send():
    cached = {"cache_control": {"type": "ephemeral"}}
    said = [{"type": "redacted_thinking", "data": "abc"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": "No such file.", "is_error": True}
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    with serving(model := scripted_model(template=template)) as url:  # It cannot reason.
        message = anthropic_client(url).beta.messages.create(
            model="any",
            max_tokens=128_000,
            system=[
                {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
                {"type": "text", "text": "You write code.", **cached},
            ],
            messages=[
                user("Hi"),
                {"role": "assistant", "content": said},
                user([result, {"type": "text", "text": "Go"}]),
            ],
            thinking={"type": "enabled", "budget_tokens": 31_999, "display": "summarized"},
            output_config={"effort": "max"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "me"},
            betas=["interleaved-thinking-2025-05-14"],
        )
    assert blocks(message) == [("text", "Hi.")]
    [prompt] = model.decoder.prompts
    assert prompt.startswith("system: You write code.\nuser: Hi\nassistant: ")
    assert prompt.endswith("tool: Error:\nNo such file.\nuser: Go\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": [user([{"type": "image", "source": {"type": "url", "url": "x"}}])]}, "base64"),
        ({"tool_choice": {"type": "tool"}}, "name of the tool"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "container": "1", "mcp_servers": [{}]},
            r"support tools \(of type web_search_20250305\), container, mcp_servers",
        ),
    ],
)
def test_refuses_what_it_cannot_honour(url, options, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        anthropic_client(url).messages.create(**HI, stream=True, extra_body=options)


def test_a_fault_ends_the_stream_with_an_error(url):
    with pytest.raises(anthropic.APIStatusError, match="GPU was lost") as caught:
        list(anthropic_client(url).messages.create(**HI | {"messages": [user("Fail")]}, stream=True))
    assert strictly(ErrorResponse, caught.value.body).error.type == "api_error"


def test_the_official_client_streams_a_tool_loop(tiny_url):
    client, turns = anthropic_client(tiny_url), [user("What is the weather in Paris?")]
    options = {"model": "any", "max_tokens": 80, "tools": [TOOL], "extra_body": {"temperature": 0}}
    with client.messages.stream(messages=turns, **options) as events:
        calling = events.get_final_message()
    assert (blocks(calling), calling.stop_reason) == ([PARIS], "tool_use")
    result = {"type": "tool_result", "tool_use_id": calling.content[0].id, "content": '{"celsius": 21}'}
    turns += [{"role": "assistant", "content": calling.content}, user([result])]
    with client.messages.stream(messages=turns, **options) as events:
        assert "".join(events.text_stream) == "It is 21 degrees in Paris."
        usage = events.get_final_message().usage
    assert usage.cache_read_input_tokens > usage.input_tokens
    counted = client.messages.count_tokens(model="any", messages=turns, tools=[TOOL]).input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted
