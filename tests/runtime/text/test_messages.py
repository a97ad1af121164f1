"""What clients send is read, in any of their spellings."""

import json

import pytest
from openai.types.chat import ChatCompletionMessage, ParsedChatCompletionMessage

from runtime import DeltaportError
from runtime.text.messages import read_messages
from runtime.text.saved import SavedChat
from tests.runtime.scripted import make_tokenizer, user
from tests.runtime.text.templates import every_template, says, shown, tools_for

FUNCTION = {"name": "act", "arguments": '{"n": 1}'}


def read(message):
    return read_messages([message])[0].model_dump(exclude_none=True)


def calling(arguments):
    return says("assistant", None, tool_calls=[{"id": "c", "function": {"name": "act", "arguments": arguments}}])


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (user(parts("Repeat: red", "blue")), user("Repeat: red\nblue")),
        (user(["a", *parts("b", kind="input_text")]), user("a\nb")),
        (says("developer", "a", name="b"), says("system", "a", name="b")),
        (says("function", "a", name="act"), says("tool", "a", name="act")),
        (says("tool", None, tool_call_id="c"), says("tool", "", tool_call_id="c")),
        (says("assistant", None, refusal="No."), says("assistant", "No.")),
        (says("assistant", [{"type": "refusal", "refusal": "No."}]), says("assistant", "No.")),
        *(
            (sent, says("assistant", "a", reasoning_content="b"))
            for sent in (
                says("assistant", "a", reasoning="b"),
                says("assistant", "a", reasoning="b", reasoning_content=None),
                says("assistant", "a", reasoning="b", reasoning_content="b"),
                says("assistant", [{"type": "thinking", "thinking": "b"}, *parts("a")]),
                ChatCompletionMessage(role="assistant", content="a", reasoning="b"),
            )
        ),
    ],
)
def test_other_spellings(sent, meant):
    assert read(sent) == meant


def test_a_reply_comes_back_as_openais_client_holds_it():
    call = {"id": "c", "type": "function", "index": 0, "function": FUNCTION | {"parsed_arguments": None}}
    reply = ParsedChatCompletionMessage[dict](role="assistant", tool_calls=[call], annotations=[], parsed={"a": 1})
    meant = {"id": "c", "type": "function", "function": {"name": "act", "arguments": {"n": 1}}}
    assert read(reply) == read(reply.model_dump()) == {"role": "assistant", "tool_calls": [meant]}


@pytest.mark.parametrize(
    "fields", [{"function_call": FUNCTION}, {"tool_calls": [{"id": None, "type": None, "function": FUNCTION}]}]
)
def test_a_call_needs_no_id(fields):
    [call] = read(says("assistant", None, **fields))["tool_calls"]
    assert call["function"] == {"name": "act", "arguments": {"n": 1}}


@pytest.mark.parametrize("arguments", ["", " ", "null", None])
def test_a_call_may_have_no_arguments(arguments):
    assert read(calling(arguments))["tool_calls"][0]["function"]["arguments"] == {}


@every_template
@pytest.mark.parametrize("arguments", ["{city: Par", "[10115, 75001]", "10115"])
def test_arguments_that_are_no_object_are_shown_as_they_were(tokenizer, arguments):
    assert arguments in shown(tokenizer, [user("Hi"), calling(arguments), says("tool", "Bad")], tools_for(tokenizer))


def test_such_arguments_survive_a_saved_chat(tmp_path):
    chat = SavedChat(messages=[calling("{city: Par")])
    chat.write(tmp_path / "chat.json", {})
    assert SavedChat.read(tmp_path / "chat.json") == chat


@pytest.mark.parametrize("depth", [200, 100_000])
def test_deep_nesting_is_refused_in_a_line(depth):
    nest, tokenizer = {}, make_tokenizer()
    for _ in range(depth):
        nest = {"a": nest}
    text = '{"a":' * depth + "1" + "}" * depth
    for chat, tools in (([calling(nest)], []), ([calling(text)], []), ([], [nest])):
        with pytest.raises(DeltaportError, match=r"^.{,150} nested more than 128 deep$"):
            tokenizer.chat_prompt([*chat, user("Hi")], 10**6, tools)


def test_nesting_up_to_the_limit_is_rendered():
    text = '{"a": ' * 127 + "1" + "}" * 127  # The list of tools is a level too.
    assert shown(make_tokenizer(), [calling(text), user("Hi")], [json.loads(text)]).count(text) == 2
