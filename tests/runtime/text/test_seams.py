"""A chat's later prompts are cut where its earlier ones were, so that a repeatable reply can resume there."""

from itertools import pairwise
from os.path import commonprefix

import pytest

from tests.runtime.scripted import user
from tests.runtime.text.templates import calls, every_template, says, tools_for

SYSTEM, REMINDER = says("system", "Be brief."), says("developer", "Be kind.")
FEW = 7
"""Tokens: an empty reasoning block, with one for each line break."""


def step(number, think=None):
    return [
        calls(f"City {number}", reasoning=None if think is False else f"Step {number}."),
        says("tool", f"Result {number}"),
    ]


def prompts_of(tokenizer, chats, think=None):
    variables = tokenizer.template_variables(think if tokenizer.can_think else None)
    return [tokenizer.chat_prompt(chat, 10**5, tools_for(tokenizer), **variables) for chat in chats]


def shared(earlier, later):
    return len(commonprefix([earlier.tokens, later.tokens]))  # noqa: RUF071


def assert_resumes(earlier, later):
    """`later` has all the cuts of `earlier`, and a mark and a cut serve it close to the end of `earlier`."""
    assert later.cuts[: len(earlier.cuts)] == earlier.cuts
    for places in (earlier.marks, earlier.cuts):
        assert any(len(earlier.tokens) - FEW <= place <= shared(earlier, later) for place in places)


@every_template
def test_turns(tokenizer):
    chat, prompts = [SYSTEM], []
    for question in ("One", "Some words. " * 100 + "\n\nWhy?", "Three", "Four"):
        prompts.append(prompt := tokenizer.chat_prompt([*chat, user(question)], 10**5))
        assert all(any(0 <= mark - cut <= 2 for cut in prompt.cuts) for mark in prompt.marks)
        chat = [*chat, user(question), says("assistant", "Long. " * 200 + "\n\nEnd.")]
    for earlier, later in pairwise(prompts):
        assert_resumes(earlier, later)
    assert len(prompt.cuts) == 6  # the system prompt, four answers and the question after the document


@every_template
@pytest.mark.parametrize("think", [None, False, True])
@pytest.mark.parametrize("start", [[SYSTEM, user("Go")], [SYSTEM, REMINDER]], ids=["asked", "unasked"])
def test_tool_loops_with_reasoning_and_system_messages(tokenizer, think, start):
    chats = [start]
    for number, notes in enumerate([[], [], [REMINDER], [], [REMINDER, SYSTEM], []]):
        chats.append([*chats[-1], *step(number, think), *notes])
    for earlier, later in pairwise(prompts_of(tokenizer, chats, think)):
        assert_resumes(earlier, later)


@every_template
def test_system_messages_between_turns(tokenizer):
    chats, answer = [[SYSTEM, user("One")]], says("assistant", "Yes.")
    for added in ([REMINDER, user("Two")], [user("Three"), REMINDER], [REMINDER], [user("Four")]):
        chats.append([*chats[-1], answer, *added])
    for earlier, later in pairwise(prompts_of(tokenizer, chats)):
        assert_resumes(earlier, later)


@every_template
def test_a_reminder_that_moves_with_the_end_of_a_loop_costs_only_the_last_step(tokenizer):
    chat = [SYSTEM, user("Go"), *step(1), *step(2)]
    earlier, later = prompts_of(tokenizer, [[*chat, REMINDER], [*chat, *step(3), REMINDER]])
    mark = max(mark for mark in earlier.marks if mark <= shared(earlier, later))
    assert "Result 2" in tokenizer.decode(earlier.tokens[:mark])


@every_template
def test_continued_messages(tokenizer):
    chat = [SYSTEM, user("One"), says("assistant", "Yes."), user("Two")]
    ends = [[], [says("assistant", "green")], [says("assistant", "red")], [says("assistant", "red pot"), user("Three")]]
    asked, *others = prompts_of(tokenizer, [[*chat, *end] for end in ends])
    assert_resumes(asked, others[0])
    for earlier, later in pairwise(others):
        assert later.cuts[: len(earlier.cuts)] == earlier.cuts
        assert any(earlier.cuts[-1] <= mark <= shared(earlier, later) for mark in earlier.marks)
