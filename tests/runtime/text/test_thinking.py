"""Reasoning is turned on and off on every template, and a last message from the assistant is continued."""

import pytest

from runtime import DeltaportError
from runtime.text.parser import Part
from tests.runtime.scripted import make_tokenizer, user
from tests.runtime.text.templates import NANO_2, R1, calls, every_template, reference, says, shown

HI = user("Hi")
KEEP_REASONING = [
    "forgets reasoning",
    "templates/qwen3_5_think.jinja",
    "templates/qwen3_8.jinja",
    "published/Qwen3-0.6B/chat_template.jinja",
    "published/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16/chat_template.jinja",
]


def prompt(tokenizer, chat, think=None, **others):
    return tokenizer.chat_prompt(chat, 10**6, **tokenizer.template_variables(think, others))


@every_template
@pytest.mark.parametrize(
    "chat", [[HI], [user("Hi /think")], [user("Hi /no_think")], [HI, calls("a"), says("tool", "b")]]
)
def test_think_decides_where_the_reply_starts(tokenizer, chat):
    off = prompt(tokenizer, chat, think=False)
    assert off.part is Part.ANSWER
    assert off.text.rstrip().endswith("</think>") == tokenizer.can_think
    if tokenizer.can_think:
        on = prompt(tokenizer, chat, think=True)
        assert on.part is Part.REASONING or on.text == reference(tokenizer, chat, add_generation_prompt=True)
        assert on.part is not Part.ANSWER


@pytest.mark.parametrize("tokenizer", ["takes commands", NANO_2], indirect=True)
def test_think_does_what_the_templates_commands_do(tokenizer):
    for think, command in ((False, "/no_think"), (True, "/think")):
        expected = reference(tokenizer, [user(f"Hi{command}")], add_generation_prompt=True)
        assert prompt(tokenizer, [HI], think).text == expected


@pytest.mark.parametrize("tokenizer", ["always reasons", R1], indirect=True)
def test_reasoning_that_a_template_always_opens_is_closed(tokenizer):
    expected = reference(tokenizer, [HI], add_generation_prompt=True) + "\n</think>\n\n"
    assert prompt(tokenizer, [HI], think=False).text == expected


def test_a_model_that_opens_its_own_reasoning_is_only_kept_from_it():
    tokenizer = make_tokenizer("{{ messages[0].content.split('</think>')[-1] }}:")
    assert [prompt(tokenizer, [HI], think).text for think in (True, False)] == ["Hi:", "Hi:<think>\n\n</think>\n\n"]


def test_a_template_may_call_its_switch_thinking():
    tokenizer = make_tokenizer("{{ messages[0].content }}:{{ '<think>' if thinking else '</think>' }}")
    assert [prompt(tokenizer, [HI], think).text for think in (True, False)] == ["Hi:<think>", "Hi:</think>"]


@pytest.mark.parametrize("tokenizer", ["forgets reasoning", "templates/qwen3_8.jinja"], indirect=True)
def test_an_effort_becomes_the_templates_nearest(tokenizer):
    nearest = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "xhigh": "xhigh", "max": "xhigh"}
    for asked, level in nearest.items():
        expected = reference(tokenizer, [HI], add_generation_prompt=True, reasoning_effort=level)
        assert prompt(tokenizer, [HI], reasoning_effort=asked).text == expected
    assert prompt(tokenizer, [HI], reasoning_effort="none") == prompt(tokenizer, [HI], think=False)


def test_a_template_that_prints_any_effort_gets_a_common_one_or_what_it_was_given():
    tokenizer = make_tokenizer("{{ reasoning_effort }}")
    levels = [prompt(tokenizer, [HI], reasoning_effort=level).text for level in ("minimal", "high", "max", "its own")]
    assert levels == ["low", "high", "high", "its own"]


def test_a_template_without_efforts_accepts_any_real_one():
    tokenizer = make_tokenizer()
    assert prompt(tokenizer, [HI], reasoning_effort="max") == prompt(tokenizer, [HI])
    with pytest.raises(DeltaportError, match="one of minimal, low"):
        prompt(tokenizer, [HI], reasoning_effort="hihg")
    with pytest.raises(DeltaportError, match="contradict"):
        prompt(tokenizer, [HI], think=True, reasoning_effort="none")


@every_template
@pytest.mark.parametrize("begun", ["green kettle", "green ", "```json\n", " a\n\nb \n"])
@pytest.mark.parametrize("think", [None, False])
def test_a_last_message_is_continued_as_in_transformers(tokenizer, begun, think):
    # Nemotron Nano 2's template puts an answer within reasoning unless it is told not to.
    question = user("Hi/no_think") if "/no_think" in tokenizer.template.source else HI
    last, variables = says("assistant", begun), tokenizer.template_variables(think)
    found = prompt(tokenizer, [HI, last], think)
    assert found.text == reference(tokenizer, [question, last], continue_final_message=True, **variables)
    assert found.part is Part.ANSWER
    assert found.text.endswith(found.begun)
    assert found.begun in begun
    assert found.begun.strip() == begun.strip()


@pytest.mark.parametrize("tokenizer", KEEP_REASONING, indirect=True)
@pytest.mark.parametrize("thought", ["Let me", "Let me ", "One.\n"])
def test_reasoning_is_kept_or_continued_as_in_transformers(tokenizer, thought):
    for content, field, part in (("green", "content", Part.ANSWER), ("", "reasoning_content", Part.REASONING)):
        chat = [HI, says("assistant", content, reasoning_content=thought)]
        found = prompt(tokenizer, chat)
        assert found.text == reference(tokenizer, chat, continue_final_message=field)
        assert (found.part, found.begun) == (part, content)


@pytest.mark.parametrize("tokenizer", ["always reasons", "takes commands", R1, NANO_2], indirect=True)
def test_reasoning_is_written_for_a_template_that_leaves_it_out(tokenizer):
    start = reference(tokenizer, [HI], add_generation_prompt=True)
    assert shown(tokenizer, [HI, says("assistant", "", reasoning="Let me")]) == f"{start}Let me"
    assert shown(tokenizer, [HI, says("assistant", "green", reasoning="Hm.")]) == f"{start}Hm.\n</think>\n\ngreen"


@pytest.mark.parametrize("tokenizer", [*KEEP_REASONING, "always reasons", R1, NANO_2], indirect=True)
def test_reasoning_may_stand_in_the_content(tokenizer):
    def continued(content, think=None, **fields):
        found = prompt(tokenizer, [HI, says("assistant", content, **fields)], think)
        return found.part, found.text, found.begun

    assert continued("<think>\nLet me") == continued("", reasoning="Let me")
    assert continued("<think>\nHm.\n</think>\n\ngreen") == continued("green", reasoning="Hm.")
    assert continued("<think>\nHm.\n</think>", think=False) == continued("", think=False, reasoning="Hm.")
    assert continued("<think>\n")[0] is Part.REASONING
    assert continued("<think></think>")[0] is continued("", think=False, reasoning="Hm.")[0] is Part.ANSWER


@every_template
def test_an_empty_last_message_stands_for_the_reply(tokenizer):
    assert prompt(tokenizer, [HI, says("assistant", None)]) == prompt(tokenizer, [HI])


@every_template
def test_a_transcript_is_not_continued(tokenizer):
    chat = [HI, says("assistant", "green ", reasoning_content="Hm.")]
    assert tokenizer.decode(tokenizer.encode_chat(chat, add_generation_prompt=False)) == reference(tokenizer, chat)


def test_a_new_turn_can_be_asked_for():
    tokenizer, chat = make_tokenizer(), [HI, says("assistant", "green")]
    expected = reference(tokenizer, chat, add_generation_prompt=True)
    assert prompt(tokenizer, chat, add_generation_prompt=True).text == expected


def test_a_begun_answer_cannot_end_the_turn():
    tokenizer = make_tokenizer()
    found = prompt(tokenizer, [HI, says("assistant", "a<|im_end|>")])
    assert (found.begun, found.tokens[-11:]) == ("a<|im_end|>", list(b"a<|im_end|>"))


@pytest.mark.parametrize("last", [says("assistant", "green"), says("assistant", "", reasoning="Hm")])
def test_what_a_template_cannot_show_cannot_be_continued(last):
    with pytest.raises(DeltaportError, match="be continued"):
        prompt(make_tokenizer("{{ messages[0].content }}"), [HI, last])
