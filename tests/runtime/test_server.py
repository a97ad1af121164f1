"""What the server says, as the official client hears it."""

import json
from contextlib import contextmanager

import openai
import pytest

from runtime import DeltaportError, Model
from tests.runtime.scripted import CALL, PATIENCE, TEMPLATE, WEATHER, scripted_model, serving, user

HI = {"model": "any", "messages": [user("Hi")]}


@contextmanager
def client_of(model):
    with serving(model) as url, openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=PATIENCE) as client:
        yield client


def script(prompt):
    if prompt.endswith("<think>\n"):
        yield "Hm.\n</think>\n\n"
    yield f"{CALL}\n{CALL}" if "get_weather" in prompt else "Ça va 😀 bien."
    if "Fail" in prompt:
        raise DeltaportError("the GPU was lost")


@pytest.fixture(scope="module")
def model():
    return scripted_model(script, context=1000)


@pytest.fixture(scope="module")
def client(model):
    with client_of(model) as client:
        yield client


def test_lists_its_model(client):
    assert [card.id for card in client.models.list()] == [client.models.retrieve("scripted").id] == ["scripted"]
    with pytest.raises(openai.NotFoundError, match="only the model scripted"):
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
        ({"tools": [WEATHER], "tool_choice": "none"}, "Ça va 😀 bien.", "", "stop"),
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


def test_accepts_what_clients_send_by_default(client, model):
    messages = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": "Two."},
        user([{"type": "text", "text": "Hi"}]),
    ]
    defaults = {"n": 1, "user": "me", "frequency_penalty": 0.0, "logprobs": False, "logit_bias": {}, "seed": None}
    client.chat.completions.create(model="any", messages=messages, response_format={"type": "text"}, **defaults)
    assert model.decoder.prompts[-1].startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>\n<|im_start|>user\nHi<")


def test_a_template_that_knows_reasoning_effort_gets_it():
    with client_of(model := scripted_model(template="{{ reasoning_effort }}" + TEMPLATE)) as client:
        client.chat.completions.create(**HI, reasoning_effort="low")
    assert model.decoder.prompts[0].startswith("low<|im_start|>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, "support n,"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 0}, "temprature"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "dict"}}}]}, "tool f"),
        ({"tools": [{"type": "web_search"}]}, "function"),
        ({"enable_thinking": True, "reasoning_effort": "none"}, "contradict"),
        ({"chat_template_kwargs": {"messages": []}}, "no option named messages"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "only parts"),
    ],
)
def test_refuses_what_it_cannot_honour(client, options, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        client.chat.completions.create(**HI, stream=stream, extra_body=options)
    assert caught.value.type == "invalid_request_error"


def test_a_full_context_has_openais_error_code(client):
    with pytest.raises(openai.BadRequestError, match="context of 1,000") as caught:
        client.chat.completions.create(model="any", messages=[user("x" * 1000)])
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


def test_the_trained_model_streams_reasons_and_calls_a_tool(tiny_bundle):
    with client_of(Model.load(tiny_bundle, "cpu")) as client:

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
