"""The grammars of custom tools. Python's `re` is the reference for what fits one."""

import json
import re

import openai
import pytest

from runtime.server.dialects.responses.tools import Custom
from tests.runtime.scripted import scripted_model, serving
from tests.runtime.server.wire import openai_client
from tests.runtime.test_grammars import CALLS, ask, calls_of, each_form, tool, wilful
from tests.runtime.text.calls import JSON, LLAMA, MINIMAX, NEMOTRON, XML

PATCHES = r"""
// The format of Codex's apply_patch, with the same features of Lark as its grammar.
start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: "*** Add File: " rest ("+" text)+ -> added
    | "*** Delete File: " rest
    | "*** Update File: " rest ("*** Move to: " rest)? edits?
edits: (place | ("+" | "-" | " ") text)+ ("*** End of File" LF)?
place: "@@" LF | "@@ " rest
rest: /(.+)/ LF
text: /(.*)/ LF

%import common.LF
"""
IS_PATCH = (
    r"\*\*\* Begin Patch\n(\*\*\* (Add File: .+\n(\+.*\n)+|Delete File: .+\n|Update File: .+\n(\*\*\* Move to: .+\n)?"
    r"((@@( .+)?\n|[-+ ].*\n)+(\*\*\* End of File\n)?)?))+\*\*\* End Patch\n?"
)
PATCH = (
    '*** Begin Patch\n*** Add File: é.xml\n+<a b="\\n">\n+\n+</parameter>\n+</tool_call>\n*** Delete File: b\n'
    "*** Update File: c\n*** Move to: d\n@@ def f():\n-  1\n+  2\n \n*** End of File\n*** End Patch"
)
MISFIT = "*** Begin Patch\n*** Add File: a\nno plus\n*** End Patch"
LANGUAGES = {
    "a list": ("lark", 'start: "[" [INT ("," INT)*] "]"\n%import common.INT', r"\[([0-9]+(,[0-9]+)*)?\]"),
    "whole lines": ("lark", 'start: (/[ab]+/ "\\n")+', r"([ab]+\n)+"),
    "line breaks in a terminal": ("lark", r"start: /[ab\n]{2,9}/", r"[ab\n]{2,9}"),
    "ignored blanks": ("lark", 'start: "a" "b"+\n%ignore /[ \\n]+/', r"a([ \n]*b)+[ \n]*"),
    "names like ours": ("lark", 'start: rule_0 TERMINAL_1\nrule_0: "}"\nTERMINAL_1: "@nested_0"', "}@nested_0"),
    "a regex": ("regex", r'^[0-9]{2}/"(a|\\)\n?$', r'[0-9]{2}/"(a|\\)\n?'),
}


def custom(definition, syntax="lark"):
    return {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def offered(definition, syntax="lark"):
    return Custom.model_validate(custom(definition, syntax)).as_function("f")


def written(text, form=XML):
    return CALLS[form].replace("city", "input").replace("Paris", text if form is XML else json.dumps(text)[1:-1])


def inputs(reply):
    return [arguments["input"] for _, arguments in calls_of(reply)]


@each_form
@pytest.mark.parametrize("text", [PATCH, PATCH + "\n"], ids=["bare", "with a line break"])
def test_a_patch_reaches_the_client_as_it_was_written(form, text):
    assert re.fullmatch(IS_PATCH, text)
    assert inputs(ask(wilful(written(text, form), form), tools=[offered(PATCHES)])) == [text]


def test_in_xml_a_patch_cannot_leave_its_grammar():
    reply = ask(model := wilful(written(MISFIT)), tools=[offered(PATCHES)], max_tokens=100)
    assert "*** Add File: a\n+" in model.tokenizer.decode(reply.tokens)
    wrong = written("*** Begin Patch\n*** Delete File: a\n*** End Pitch")
    assert inputs(ask(wilful(wrong), tools=[offered(PATCHES)])) == [
        "*** Begin Patch\n*** Delete File: a\n*** End Patch"
    ]


@pytest.mark.parametrize("form", [JSON, LLAMA, NEMOTRON, MINIMAX], ids=lambda form: form.name)
@pytest.mark.parametrize("text", [MISFIT, PATCH[:-1], PATCH + "."], ids=["a wrong line", "too short", "too long"])
def test_in_json_a_misfit_stays_text(form, text):
    assert not re.fullmatch(IS_PATCH, text)
    reply = ask(wilful(written(text, form), form), tools=[offered(PATCHES)])
    assert (reply.text, reply.tool_calls) == (written(text, form), [])


@pytest.mark.parametrize(
    ("form", "language"),
    [*((XML, name) for name in LANGUAGES), *((form, "a regex") for form in (JSON, LLAMA, NEMOTRON, MINIMAX))],
    ids=lambda value: getattr(value, "name", value),
)
def test_whatever_the_model_would_say_a_required_call_fits(form, language):
    syntax, definition, reference = LANGUAGES[language]
    model, tools = wilful(form=form), [offered(definition, syntax)]
    for seed in range(6):
        reply = ask(model, seed=seed, tools=tools, tool_choice="required", max_tokens=2000)
        assert (reply.finish, reply.text) == ("tool_calls", "")
        assert all(re.fullmatch(reference, text) for text in inputs(reply))


@each_form
def test_a_regex_corrects_a_call_that_the_model_chose_to_make(form):
    assert inputs(ask(wilful(written("cat", form), form), tools=[offered("c[u]t", "regex")])) == ["cut"]


@pytest.mark.parametrize(
    ("definition", "text"),
    [
        (r"start: /[\s\S]+/", "if (a < b) {\n  go();\n}"),
        (r"start: /[a-z\n]+/", "a\nb"),
        ('start: (/.+/ "\\n")* /.+/', "<ul>\n<li>\n</ul>"),
        ("start: /.+/", ' "3.10" '),
    ],
)
def test_a_grammar_that_could_take_the_closing_tags_lets_calls_and_the_turn_end(definition, text):
    script = f"{written(text)}\n{CALLS[XML].replace('=f>', '=g>')}"
    reply = ask(wilful(script), tools=[offered(definition), tool(name="g", strict=False)])
    assert (calls_of(reply), reply.finish) == ([("f", {"input": text}), ("g", {"city": "Paris"})], "tool_calls")


def test_one_line_break_can_end_both_the_input_and_its_line():
    assert inputs(ask(wilful(written("a\nb")), tools=[offered(LANGUAGES["whole lines"][1])])) == ["a\nb\n"]


def test_the_turn_may_end_with_the_input_but_a_limit_may_not():
    script = written("ab").partition("\n</parameter>")[0]
    model, tools = wilful(script), [offered("start: /[ab]+/")]
    assert inputs(ask(model, tools=tools)) == ["ab"]
    reply = ask(model, tools=tools, max_tokens=len(model.tokenizer.encode(script)))
    assert (reply.text, reply.tool_calls) == (script, [])


def chain(links):
    return "start: r0\n" + "".join(f'r{link}: "a" r{link + 1}\n' for link in range(links)) + f'r{links}: "a"'


def test_the_longest_chain_of_rules_compiles():
    assert inputs(ask(wilful(written("a" * 299)), tools=[offered(chain(298))])) == ["a" * 299]


@pytest.mark.parametrize(
    ("syntax", "definition", "cause"),
    [
        ("lark", 'a: "b"', "no start rule"),
        ("lark", "start: WORD", "unknown name.*WORD"),
        ("lark", 'start: "a"\n} start: "b"', r"2\(1\)"),
        ("lark", '{"grammars": [{"lark_grammar": "start: /a/"}]}', r"1\(1\)"),
        ("lark", "start: start", "no text fits"),
        ("lark", "start: <[65]>", r"<\[65\]>"),
        ("lark", "start: @nested_0", "@nested_0"),
        ("lark", '%llguidance {"allow_invalid_utf8": true}\nstart: "a"', "%llguidance"),
        ("lark", "start: a\na[max_tokens=3]: /.*/", "max_tokens"),
        ("lark", chain(299), "300 rules"),
        ("lark", f'start: "{"a" * 300_000}"', "50,000 bytes"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a)|(b", "unopened group"),
        ("regex", "a\\", "lexer error"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_its_tools_name(syntax, definition, cause):
    with serving(scripted_model(context=10_000)) as url, pytest.raises(openai.BadRequestError) as caught:
        openai_client(url).responses.create(model="any", input="Hi", tools=[custom(definition, syntax)], stream=True)
    assert re.search(f"grammar of the tool f .*{cause}", caught.value.body["message"])


@pytest.mark.parametrize(("text", "kind"), [(PATCH, "custom_tool_call"), (MISFIT, "message")], ids=["fit", "misfit"])
def test_the_official_client_gets_only_a_patch_that_fits(text, kind):
    with serving(scripted_model(written(text, JSON))) as url:
        [item] = openai_client(url).responses.create(model="any", input="Hi", tools=[custom(PATCHES)]).output
    assert (item.type, getattr(item, "input", text)) == (kind, text)


def test_the_trained_model_is_held_to_a_grammar(tiny_url):
    weather = custom('start: "Qx" | "Zv"') | {"name": "get_weather", "description": "Get the weather in a city"}
    options = {"model": "any", "temperature": 0, "reasoning": {"effort": "none"}, "max_output_tokens": 200}
    response = openai_client(tiny_url).responses.create(
        input="What is the weather in Paris?", tools=[weather], **options
    )
    assert [item.input for item in response.output] in (["Qx"], ["Zv"])
