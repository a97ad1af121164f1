"""Turns reasoning on and off, and sets its effort, by whatever means a template offers."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.habits import QUESTION, Habits
from runtime.text.parser import END_THINK, THINK, Part
from runtime.text.template import Template

SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates are told to reason."""
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
COMMON_EFFORTS = ("low", "medium", "high")
OPEN, CLOSE = f"{THINK}\n", f"\n{END_THINK}\n\n"
INSIDE_WORD = re.compile(r"(?<=\S)/(?=think)|/(?=think\w)")
"""Where `/think` is no command, as in src/thinking.py. Nemotron Nano 2's template would obey it, and cut it out."""


class Thinking:
    def __init__(self, template: Template | None, habits: Habits) -> None:
        self._source, self._variables = (template.source, template.variables) if template else ("", frozenset())
        self._habits = habits
        self.tagged = THINK in self._source or END_THINK in self._source
        """Whether the model reasons between the tags that replies are parsed by."""

    @property
    def possible(self) -> bool:
        return self.tagged or not self._variables.isdisjoint(SWITCHES)

    @cached_property
    def takes_commands(self) -> bool:
        """Whether the template looks for /think and /no_think in messages."""
        return _is_closed(self._ask("/no_think")) and _is_open(self._ask("/think"))

    def variables(self, think: bool | None, effort: object) -> dict[str, Any]:
        """What to tell the template. The level `none` turns reasoning off, and any other becomes the nearest it has."""
        if effort == "none":
            if think:
                raise DeltaportError("think=True and the reasoning_effort none contradict each other")
            think, effort = False, None
        if think and not self.possible:
            raise DeltaportError("this model's chat template does not provide for reasoning")
        switches = {"enable_thinking", *self._variables.intersection(SWITCHES)}
        variables: dict[str, Any] = {} if think is None else dict.fromkeys(switches, think)
        if effort is not None and "reasoning_effort" in self._variables:
            variables["reasoning_effort"] = self._nearest(effort)
        elif effort not in (None, *EFFORTS):
            raise DeltaportError(f"reasoning_effort must be none or one of {', '.join(EFFORTS)}")
        return variables

    def enforce(self, prompt: str, variables: Mapping[str, Any]) -> str:
        """Opens or closes the reasoning at the end of a prompt, where the template did not do as it was told."""
        think = variables.get("enable_thinking")
        if think is None or not self.tagged or self._obeys or (think and self._model_decides):
            return prompt
        return without_reasoning(prompt) + (OPEN if think else self._none)

    def before_answer(self, prompt: str, thought: str) -> str:
        """The start of a turn, ended so that `thought` has been had and an answer can follow."""
        if self.tagged and thought.strip() and thought.strip() not in prompt[len(without_reasoning(prompt)) :]:
            return without_reasoning(prompt) + OPEN + thought.strip("\n") + CLOSE
        return without_reasoning(prompt) + self._none if _is_open(prompt) else prompt

    def first_part(self, prompt: str) -> Part:
        if _is_open(prompt):
            return Part.REASONING
        return Part.OPENING if self.possible and not _is_closed(prompt) else Part.ANSWER

    @cached_property
    def _obeys(self) -> bool:
        on, off = (self._ask(think=think) for think in (True, False))
        return on != off and not _is_open(off)

    @cached_property
    def _model_decides(self) -> bool:
        """Such a template may also serve a model that never learnt to close its reasoning."""
        return self.first_part(self._ask()) is Part.OPENING

    @cached_property
    def _none(self) -> str:
        """Empty reasoning, in the template's own spelling if it has one."""
        prompt = self._ask("/no_think")
        return prompt[len(without_reasoning(prompt)) :] if self.takes_commands else OPEN + CLOSE

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels that the template takes. Some take any word, so a rare level counts only if it is named."""
        named = (each for each in EFFORTS if each in COMMON_EFFORTS or re.search(f"[\"']{each}[\"']", self._source))
        return [each for each in named if self._ask(think=True, effort=each)]

    def _nearest(self, effort: object) -> object:
        """Of two that are as near, the higher. A level of the template's own invention is left for it to judge."""
        if effort not in EFFORTS:
            return effort
        wanted = EFFORTS.index(effort)
        return min(reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort)

    def _ask(self, content: str = "Hello", think: bool | None = None, effort: str | None = None) -> str:
        variables = dict.fromkeys(SWITCHES, think) | {"reasoning_effort": effort}
        given: dict[str, Any] = {name: value for name, value in variables.items() if value is not None}
        return self._habits.attempt([QUESTION | {"content": content}], **given)


def without_reasoning(prompt: str) -> str:
    """The prompt without the reasoning that it opens or closes at its end."""
    start = prompt.rfind(THINK) if _is_open(prompt) or _is_closed(prompt) else -1
    if start < 0 or prompt.count(END_THINK, start) > 1:  # A closing tag may stand alone.
        return prompt.rstrip().removesuffix(END_THINK) if _is_closed(prompt) else prompt
    return prompt[:start]


def _is_open(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _is_closed(prompt: str) -> bool:
    return prompt.rstrip().endswith(END_THINK)
