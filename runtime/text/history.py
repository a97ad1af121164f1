"""Puts a history into a shape that the template takes, and of which it loses nothing.

What becomes of a message depends on the messages before it, so a chat that grows keeps the start of its prompt.
"""

import json
from collections.abc import Iterator
from itertools import groupby, takewhile

from runtime.text.habits import Fields, Habits

NO_QUESTION: Fields = {"role": "user", "content": ""}
SILENCE: Fields = {"role": "assistant", "content": ""}


def leading_system(chat: list[Fields]) -> list[Fields]:
    return list(takewhile(lambda message: message["role"] == "system", chat))


def arrange_roles(chat: list[Fields], habits: Habits, with_tools: bool) -> list[Fields]:
    leading = leading_system(chat)
    system = [_joined(leading)] if leading else []
    turns = [message for turn in _turns(chat[len(leading) :]) for message in _recast(turn, habits)]
    if system and not habits.shows("system", "user"):
        system, turns = [], [_quoted(system[0]), *turns]
    if _lacks_question(turns, habits, with_tools):
        turns = [NO_QUESTION, *turns]
    if turns and turns[-1].get("tool_calls") and habits.shows_calls and not habits.shows_last_call:
        turns = [*turns, NO_QUESTION]
    if not habits.shows("user", "user", "assistant", "assistant", "user"):
        turns = list(_alternating(turns))
    return [*system, *turns]


def spell_calls(message: Fields, habits: Habits) -> Fields:
    """Writes calls into the content, if the template does not show them."""
    if not message.get("tool_calls") or habits.shows_calls:
        return message
    lines = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
    if form := habits.form:
        lines = [f"{form.opening}\n{line}\n{form.closing}" for line in lines]
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}


def split_calls(message: Fields, habits: Habits) -> Iterator[Fields]:
    """Makes several turns of one that the template would not show whole."""
    speech = {key: value for key, value in message.items() if key != "tool_calls"}
    if not (calls := message.get("tool_calls")):  # Templates take even an empty list for a call.
        yield speech
    elif not habits.shows_calls:
        yield message
    else:
        if message["content"].strip() and not habits.shows_words_with_calls:
            yield speech
            speech = SILENCE
        first, *others = [[call] for call in calls] if habits.shows_one_call else [calls]
        yield speech | {"tool_calls": first}
        yield from (SILENCE | {"tool_calls": other} for other in others)


def _turns(chat: list[Fields]) -> list[list[Fields]]:
    """Each message that is not the system's, with the system messages that follow it."""
    turns: list[list[Fields]] = []
    for message in chat:
        if message["role"] == "system":
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _recast(turn: list[Fields], habits: Habits) -> list[Fields]:
    """The user says what the template cannot show in its own role and place."""
    message, *notes = turn
    if message["role"] == "tool" and not habits.shows("user", "call", "tool", with_tools=True):
        message = _quoted(message)
    if not notes or habits.shows("system", "user", "assistant", "system", "user"):
        return [message, *notes]
    if message["role"] == "tool" and habits.questions_end_loops:
        return [_joined([message, *map(_quoted, notes)])]
    return [message, *map(_quoted, notes)]


def _lacks_question(turns: list[Fields], habits: Habits, with_tools: bool) -> bool:
    roles = [message["role"] for message in turns]
    if roles[:1] == ["tool"] or (roles[:1] == ["assistant"] and not habits.takes_greeting(with_tools)):
        return True
    # A tool loop keeps its empty question when a real one follows. A greeting is left as the template knows it.
    unasked = "user" not in roles or bool(turns[0].get("tool_calls"))
    return unasked and not habits.shows("system", with_tools=with_tools)


def _alternating(turns: list[Fields]) -> Iterator[Fields]:
    for role, run in groupby(turns, key=lambda message: message["role"]):
        messages = list(run)
        yield from messages if role == "tool" else [_joined(messages)]


def _quoted(message: Fields) -> Fields:
    role = message["role"]
    return {"role": "user", "content": f"<{role}>\n{message['content']}\n</{role}>"}


def _joined(run: list[Fields]) -> Fields:
    """One message, in the role of the first."""
    joined = run[0] | {"tool_calls": [call for message in run for call in message.get("tool_calls", ())]}
    for field in ("content", "reasoning_content"):
        if texts := [message[field] for message in run if message.get(field)]:
            joined[field] = "\n\n".join(texts)
    return joined
