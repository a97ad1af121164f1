"""Every template gets every history, and shows all of it."""

import random
import re

import pytest

from runtime import Model
from tests.runtime.scripted import user
from tests.runtime.text.templates import NANO_2, calls, every_template, reference, says, shown, tools_for

SYSTEM, ANSWER, RESULT = says("system", "Be brief."), says("assistant", "Yes."), says("tool", "sunny")


def random_chat(draw):
    words = (f"word{number}." for number in range(99))
    kinds = ["system", "developer", "user", "assistant", "tool", "call", "words and call"]
    return [
        calls(content=next(words) if "words" in kind else "", city=next(words))
        if "call" in kind
        else says(kind, next(words))
        for kind in draw.choices(kinds, k=draw.randint(1, 7))
    ]


@every_template
def test_all_that_was_said_is_shown_once_and_in_order_whatever_the_roles(tokenizer):
    draw = random.Random(0)
    for _ in range(60):
        chat = random_chat(draw)
        text = shown(tokenizer, chat, draw.choice([[], tools_for(tokenizer)]))
        assert re.findall(r"word\d+", text) == re.findall(r"word\d+", str(chat)), chat


@every_template
def test_leading_system_messages_become_one(tokenizer):
    chat, tools = [says("system", "One."), says("developer", "Two."), user("Hi")], tools_for(tokenizer)
    assert shown(tokenizer, chat, tools) == shown(tokenizer, [says("system", "One.\n\nTwo."), user("Hi")], tools)


@every_template
def test_a_usual_chat_is_left_as_it_is(tokenizer):
    chat, tools = [user("One"), ANSWER, user("Two")], tools_for(tokenizer)
    chat += [calls("Paris", reasoning="Hm."), RESULT] if tools else []
    assert shown(tokenizer, chat, tools) == reference(tokenizer, chat, tools, add_generation_prompt=True)


@pytest.mark.parametrize("tokenizer", ["takes commands", "published/Qwen3-0.6B/chat_template.jinja"], indirect=True)
def test_a_template_that_shows_a_late_system_message_gets_it_as_one(tokenizer):
    chat = [user("One"), ANSWER, SYSTEM, user("Two")]
    assert shown(tokenizer, chat) == reference(tokenizer, chat, add_generation_prompt=True)


@pytest.mark.parametrize("tokenizer", ["forgets reasoning", "templates/qwen3_5_think.jinja"], indirect=True)
@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([SYSTEM], [SYSTEM, user("")]),
        ([SYSTEM, calls("Paris"), RESULT], [SYSTEM, user(""), calls("Paris"), RESULT]),
        ([RESULT, user("Hi")], [user(""), RESULT, user("Hi")]),
        ([SYSTEM, ANSWER, user("Hi")], [SYSTEM, ANSWER, user("Hi")]),
        ([user("Hi"), ANSWER, SYSTEM], [user("Hi"), ANSWER, user("<system>\nBe brief.\n</system>")]),
        (
            [user("Hi"), calls("Paris", reasoning="Hm."), RESULT, SYSTEM],
            [user("Hi"), calls("Paris", reasoning="Hm."), says("tool", "sunny\n\n<system>\nBe brief.\n</system>")],
        ),
    ],
)
def test_a_template_that_needs_a_question_and_takes_one_system_message(tokenizer, sent, meant):
    assert shown(tokenizer, sent) == reference(tokenizer, meant, add_generation_prompt=True)


@every_template
def test_a_greeting_stays_the_assistants(tokenizer):
    tools = tools_for(tokenizer)
    assert shown(tokenizer, [ANSWER, user("Hi")], tools) != shown(tokenizer, [user("Yes."), user("Hi")], tools)


@pytest.mark.parametrize("tokenizer", ["takes commands", NANO_2], indirect=True)
def test_a_path_is_not_taken_for_a_command_to_think(tokenizer):
    question = "Is a/think or /thinking.py closed by </think>?"
    text = shown(tokenizer, [says("system", "/no_think"), user(question)])
    assert question in text
    assert text.endswith("<think></think>")


def test_a_trained_model_sees_a_late_system_message_and_continues_an_answer(tiny_bundle):
    with Model.load(tiny_bundle, "cpu", 512) as model:
        chat = [SYSTEM, user("My name is Ann.")]
        first = model.chat(chat, 20, temperature=0)
        chat += [first.read(), says("developer", "My code is 48213."), user("What is my code?")]
        second = model.chat(chat, 20, temperature=0)
        assert second.read().content == "Your code is 48213."
        assert second.reused >= first.prompt_tokens - 4  # The template leaves the empty reasoning out of a history.
        chat = [user("Repeat: a green kettle with two oars"), says("assistant", "a green kettle")]
        assert model.chat(chat, 20, temperature=0).read().content == " with two oars"
