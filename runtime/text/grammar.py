"""What a reply may say, as a grammar: free reasoning, and then prose, a JSON value or calls."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runtime.errors import DeltaportError
from runtime.text.parser import END_THINK, THINK, Calling, Part
from runtime.text.schemas import Schema, refusing
from runtime.text.tools.elements import FUNCTION, read_elements
from runtime.text.tools.forms import Form
from runtime.text.tools.rules import ANY, Rules, calls_rule, elements_rule, input_rule, literal, object_rule, without
from runtime.text.tools.schema import CustomSignature, Signature

Format = Mapping[str, Any]
"""OpenAI's `response_format`."""
ToolChoice = str | Mapping[str, Any]

GAP = r"/\n{1,2}/"
"""The line breaks that models write before an answer."""


def write_grammar(
    part: Part, response_format: Format | None, calling: Calling | None, choice: ToolChoice | None, spaced: bool
) -> tuple[str | None, Calling | None]:
    """The grammar of a reply that starts in `part`, or None if it is free, and how the parser is to read its calls."""
    schema, (calling, required) = _read_format(response_format), _choose(calling, choice)
    prose = schema is None and not required
    if prose and (not calling or _is_free(calling)):
        return None, calling

    rules, answers = Rules(), []
    if schema and not required:
        answers.append(f"{GAP}? {rules.rule(schema.rule(schema.root, spaced))}")
    if prose and calling:
        answers.append(rules.terminal(_prose(calling)))
    if calling and calling.tools:
        calls, calling = _calls(rules, calling, prose, spaced)
        lead = rules.terminal(f"{_prose(calling) if prose else f'{GAP}?'} {literal(calling.form.opening)}")
        answers.append(f"{lead} {calls}" if calling.form.closing else f"({lead} | {GAP})? {calls}")
    answer = rules.rule(" | ".join(answers))

    reasoned = f"{rules.terminal(f'{without(END_THINK)} {literal(END_THINK)}')} {answer}"
    if prose:  # Otherwise a turn that ends within its reasoning would lack what was promised.
        reasoned += f" | {rules.terminal(without(END_THINK))}"
    opens = rules.terminal(rf"/\s*/ {literal(THINK)}" if prose else f"{GAP}? {literal(THINK)}")
    starts = {Part.REASONING: reasoned, Part.OPENING: f"{answer} | {opens} ({reasoned})"}
    return rules.grammar(starts.get(part, answer)), calling if calling and calling.tools else None


def _read_format(response_format: Format | None) -> Schema | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Schema({"type": "object"})
        case {"type": "json_schema", "json_schema": {"schema": Mapping() | bool() as schema}}:
            with refusing("the schema of response_format"):
                return Schema(schema)
    raise DeltaportError(
        'response_format must be {"type": "text"}, {"type": "json_object"} '
        'or {"type": "json_schema", "json_schema": {"schema": ...}}'
    )


def _choose(calling: Calling | None, choice: ToolChoice | None) -> tuple[Calling | None, bool]:
    """The calls that remain, and whether one must be made."""
    match choice:
        case None | "auto":
            return calling, False
        case "none":
            return calling and replace(calling, tools={}, withheld=tuple(calling.tools)), False
        case "required":
            if not calling:
                raise DeltaportError('tool_choice "required" needs tools')
            return calling, True
        case {"type": "function", "function": {"name": str(name)}}:
            if not calling or name not in calling.tools:
                raise DeltaportError(f"tool_choice names {name}, which is not among the tools")
            return replace(calling, tools={name: calling.tools[name]}, parallel=False), True
    raise DeltaportError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    )


def _is_free(calling: Calling) -> bool:
    return bool(calling.tools) and not any(_is_strict(tool, calling.form) for tool in calling.tools.values())


def _is_strict(tool: Signature, form: Form) -> bool:
    """A Lark grammar knows nothing of the escapes in a JSON string, so there an input is only checked once written."""
    if isinstance(tool, CustomSignature):
        return bool(tool.grammar.regex) or form.bodies[0] is read_elements
    return tool.strict


def _prose(calling: Calling) -> str:
    """Text that starts neither reasoning nor a call."""
    form, starts = calling.form, [THINK]
    if not form.closing:  # A call needs no tag.
        starts += [json.dumps({"name": name})[:-1] for name in calling.withheld] or ["{"]
    tags = (form.opening, FUNCTION) if read_elements in form.bodies else (form.opening,)
    return rf"({without(*tags)} & ~(/\s*/ {literal(*starts)} {ANY}))"


def _calls(rules: Rules, calling: Calling, prose: bool, spaced: bool) -> tuple[str, Calling]:
    """Where there may be prose, a call that does not fit is text. So only there can a tool's schema go unenforced."""
    form, calls, unclosed, tools = calling.form, [], [], {}
    for name, tool in calling.tools.items():
        with refusing(f"the parameters of the tool {name}"):
            schema, quoted = Schema(tool.schema) if _is_strict(tool, form) or not prose else None, set[str]()
            if form.bodies[0] is not read_elements:
                call = object_rule(rules, form, name, schema, spaced)
            elif isinstance(tool, CustomSignature):
                call, starts = input_rule(rules, name, tool.grammar)
                unclosed += starts
            else:
                call, quoted = elements_rule(rules, name, schema, spaced)
        calls.append(call)
        tools[name] = tool.held_to_grammar(quoted) if schema else tool
    rule = calls_rule(rules, form, calls, unclosed, calling.parallel)
    return rule, replace(calling, tools=tools, held=True, prose=prose)
