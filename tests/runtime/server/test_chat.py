"""OpenAI's chat and text completions, as the official client hears them."""

import json
from contextlib import contextmanager

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from runtime import Model
from tests.runtime.scripted import TEMPLATE, WEATHER, scripted_model, serving, user
from tests.runtime.server.wire import CHAT, GREETING, call, openai_client, stream, strictly

HI = {"model": "any", "messages": [user("Hi")]}


@contextmanager
def client_of(model):
    with serving(model) as url, openai_client(url) as client:
        yield client


@pytest.fixture(scope="module")
def client(url):
    with openai_client(url) as client:
        yield client


def test_lists_its_model(client):
    assert [card.id for card in client.models.list()] == [client.models.retrieve("scripted").id] == ["scripted"]
    with pytest.raises(openai.NotFoundError, match="no model named 'other'"):
        client.models.retrieve("other")


@pytest.mark.parametrize(
    ("options", "text", "reasoning", "finish"),
    [
        ({}, "Ça va 😀 bien.", "", "stop"),
        ({"stop": " bi"}, "Ça va 😀", "", "stop"),
        ({"max_completion_tokens": 3}, "Ça", "", "length"),
        ({"reasoning_effort": "low"}, "Ça va 😀 bien.", "Hm.", "stop"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}, "max_tokens": 2}, "", "Hm", "length"),
        ({"extra_body": {"enable_thinking": True, "reasoning_budget": 1}}, "Ça va 😀 bien.", "H", "stop"),
    ],
)
def test_streamed_and_whole_replies_agree(client, options, text, reasoning, finish):
    whole = client.chat.completions.create(**HI, **options)
    [choice] = whole.choices
    assert (choice.message.content, choice.message.reasoning_content or "") == (text, reasoning)
    *chunks, last = client.chat.completions.create(**HI, **options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant"
    assert "".join(delta.content or "" for delta in deltas) == text
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason == finish
    assert (last.choices, last.usage) == ([], whole.usage)


def test_streamed_tool_calls_add_up(client):
    with client.chat.completions.stream(**HI, tools=[WEATHER]) as stream:
        [choice] = stream.get_final_completion().choices
    first, second = choice.message.tool_calls
    assert (choice.finish_reason, second.function.arguments) == ("tool_calls", '{"city": "Paris"}')
    assert first.id != second.id
    [single] = client.chat.completions.create(**HI, tools=[WEATHER], parallel_tool_calls=False).choices
    assert (single.message.content, len(single.message.tool_calls)) == (None, 1)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's opinion of /v1/completions
@pytest.mark.parametrize("prompt", ["ab", ["ab"], [97, 98], [[97, 98]]])
def test_completes_text_and_token_ids(client, model, prompt):
    whole = client.completions.create(model="any", prompt=prompt, stop=["😀"])
    chunks = client.completions.create(model="any", prompt=prompt, stop=["😀"], stream=True)
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == "Ça va "
    assert (model.decoder.prompts[-1], whole.usage.prompt_tokens) == ("ab", 2)


@pytest.mark.parametrize(
    "prompt",
    ["", "\ud83d", ["a", "b"], [[97], [98]], [], 5],
    ids=["empty", "surrogate", "texts", "ids", "none", "number"],
)
def test_refuses_what_is_not_one_prompt(url, prompt):
    assert call(url, {"prompt": prompt}, path="/v1/completions")[0] == 400


@pytest.mark.parametrize("options", [{"logprobs": True, "top_logprobs": 2}, {"tools": [WEATHER]}])
def test_bodies_and_chunks_have_the_official_types(url, options):
    options = options | {"n": 2, "stream_options": {"include_usage": True}}
    whole = call(url, options)[1]
    assert [choice["message"].pop("reasoning_content") for choice in whole["choices"]] == [None, None]
    *chunks, last = [strictly(ChatCompletionChunk, chunk) for chunk in stream(url, options, CHAT)]
    assert last.usage == strictly(ChatCompletion, whole).usage
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role] == [0, 1]
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason] == [0, 1]


def test_logprobs_spell_the_text(client, url):
    options = HI | {"logprobs": True, "top_logprobs": 2}
    content = client.chat.completions.create(**options).choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in content).decode() == GREETING
    assert all(each.top_logprobs[0].logprob == each.logprob > each.top_logprobs[1].logprob for each in content)
    chunks = client.chat.completions.create(**options, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == content
    [choice] = strictly(Completion, call(url, {"prompt": "a", "logprobs": 0}, path="/v1/completions")[1]).choices
    assert choice.logprobs.token_logprobs == [each.logprob for each in content[:16]]


def test_several_choices_differ_and_a_seed_repeats_them(random_bundle):
    with Model.load(random_bundle, "cpu") as model, client_of(model) as client:
        options = HI | {"n": 3, "seed": 1, "max_tokens": 8, "temperature": 2}
        whole = client.chat.completions.create(**options)
        texts = [""] * 3
        for chunk in client.chat.completions.create(**options, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        single = client.chat.completions.create(**options | {"n": 1})
    assert texts == [choice.message.content for choice in whole.choices]
    assert (len(set(texts)), texts[0]) == (3, single.choices[0].message.content)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (single.usage.prompt_tokens, 24)


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 1, "user": "me", "frequency_penalty": 0.0, "logprobs": False, "logit_bias": {}, "seed": None},
        {"response_format": {"type": "text"}, "modalities": ["text"], "tools": [], "functions": []},
        {"max_tokens": -1, "top_k": -1, "stop": ""},
        {"max_completion_tokens": 1_000_000, "stop": ["", "x"]},
        {"store": True, "verbosity": "low", "keep_alive": "5m", "cache_prompt": True, "prompt_cache_retention": "24h"},
        {"stream_options": {"include_obfuscation": True, "continuous_usage_stats": False}},
        {"prediction": {"type": "content", "content": "Ça"}, "typical_p": 1.0, "mirostat": 0},
    ],
)
def test_accepts_what_cannot_change_a_reply(client, fields):
    assert client.chat.completions.create(**HI, extra_body=fields).choices[0].message.content == GREETING


@pytest.mark.parametrize(
    ("field", "value", "option"),
    [
        ("frequency_penalty", 0.5, "frequency_penalty"),
        ("repetition_penalty", 1.1, "repetition_penalty"),
        ("repeat_penalty", 1.2, "repetition_penalty"),
    ],
)
def test_penalties_reach_the_sampler(client, model, field, value, option):
    client.chat.completions.create(**HI, extra_body={field: value})
    assert getattr(model.decoder.samplings[-1], option) == value


def test_a_bias_decides_the_token(random_bundle):
    with Model.load(random_bundle, "cpu") as model, client_of(model) as client:
        [token] = model.tokenizer.encode("a")
        reply = client.chat.completions.create(
            **HI, logit_bias={str(token): 100}, max_tokens=3, reasoning_effort="none"
        )
    assert reply.choices[0].message.content == "aaa"


def test_an_effort_asks_for_reasoning_only_where_the_model_can():
    with client_of(scripted_model(template="{{ messages[0].content }}")) as client:
        assert client.chat.completions.create(**HI, reasoning_effort="high").choices[0].message.content == "Hi."
        with pytest.raises(openai.BadRequestError, match="does not provide for reasoning"):
            client.chat.completions.create(**HI, extra_body={"enable_thinking": True})


def test_a_model_without_tools_answers_where_none_may_be_called():
    with client_of(scripted_model(template="{{ messages[0].content }}")) as client:
        reply = client.chat.completions.create(**HI, tools=[WEATHER], tool_choice="none")
        assert reply.choices[0].message.content == "Hi."
        with pytest.raises(openai.BadRequestError, match="tools"):
            client.chat.completions.create(**HI, tools=[WEATHER])


def test_allowed_tools_are_the_only_ones_offered(client, model):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    client.chat.completions.create(**HI, tools=[WEATHER, other], tool_choice=choice)
    assert f"tools\n{json.dumps([other])}<" in model.decoder.prompts[-1]


def test_names_all_that_it_lacks_at_once(client):
    fields = {"audio": {}, "mirostat": 2, "web_search_options": {}, "tools": [{"type": "custom"}], "seed": "x"}
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**HI, extra_body=fields)
    assert (caught.value.code, caught.value.param in fields) == ("unsupported_parameter", True)
    assert all(name in caught.value.message for name in fields)


def test_a_template_that_knows_reasoning_effort_gets_it():
    with client_of(model := scripted_model(template="{{ reasoning_effort }}" + TEMPLATE)) as client:
        client.chat.completions.create(**HI, reasoning_effort="low")
    assert model.decoder.prompts[0].startswith("low<|im_start|>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 0}, "temprature"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"tools": [WEATHER], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "dict"}}}]}, "tool f"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "contradict"),
        ({"chat_template_kwargs": {"messages": []}}, "no option named messages"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "must be inline"),
    ],
)
def test_refuses_what_it_cannot_honour(client, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**HI, stream=stream, extra_body=options)
    assert caught.value.type == "invalid_request_error"


def test_a_full_context_has_openais_error_code(client):
    with pytest.raises(openai.BadRequestError, match="context of 2,000") as caught:
        client.chat.completions.create(model="any", messages=[user("x" * 2000)])
    assert caught.value.code == "context_length_exceeded"


def test_a_fault_of_the_device_reaches_the_client_and_the_server_goes_on(client):
    with pytest.raises(openai.InternalServerError, match="GPU was lost"):
        client.chat.completions.create(model="any", messages=[user("Fail")])
    with pytest.raises(openai.APIError, match="GPU was lost"):
        list(client.chat.completions.create(model="any", messages=[user("Fail")], stream=True))
    assert client.chat.completions.create(**HI).choices[0].finish_reason == "stop"


def test_a_base_model_only_completes():
    with client_of(scripted_model(template=None)) as client, pytest.raises(openai.BadRequestError, match="/v1/compl"):
        client.chat.completions.create(**HI)


def test_the_trained_model_streams_reasons_and_calls_a_tool(tiny_url):
    with openai_client(tiny_url) as client:

        def ask(*messages, **options):
            return client.chat.completions.create(
                model="any", messages=messages, temperature=0, max_tokens=80, **options
            )

        pieces = [chunk.choices[0].delta.content or "" for chunk in ask(user("My code is 48213."), stream=True)]
        assert "".join(pieces) == "I will remember that."
        assert len(pieces) > 4

        message = ask(user("Define river."), reasoning_effort="medium").choices[0].message
        assert message.reasoning_content == "The user asks for the meaning of river."
        assert message.content.startswith("River")

        question = user("What is the weather in Paris?")
        calling = ask(question, tools=[WEATHER]).choices[0].message
        [call] = calling.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 21}'}
        final = ask(question, calling, result, tools=[WEATHER])
        assert final.choices[0].message.content == "It is 21 degrees in Paris."
        assert final.usage.prompt_tokens_details.cached_tokens > final.usage.prompt_tokens / 2
