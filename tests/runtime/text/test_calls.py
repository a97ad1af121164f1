"""What models write where they mean a call, and what they do not."""

import json
import sys

import pytest

from runtime import DeltaportError
from runtime.text import cursor
from runtime.text.parser import Calling, Part, ReplyParser
from runtime.text.tools.schema import read_tools
from tests.runtime.scripted import scripted_model, user
from tests.runtime.text.calls import JSON, LLAMA, MINIMAX, NEMOTRON, STRING, XML, exact, parse, tool

INTEGER, ARRAY, OBJECT = {"type": "integer"}, {"type": "array"}, {"type": "object"}
DEFINITIONS = {"$defs": {"Größe": STRING, "tree": {"anyOf": [STRING, ARRAY | {"items": {"$ref": "#/$defs/tree"}}]}}}


def p(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def xml(*parameters):
    return f"<tool_call>\n<function=act>\n{''.join(parameters)}</function>\n</tool_call>"


def read(text, schema=None, **options):
    """The reasoning, the answer and the arguments of each call, which must not depend on how the text arrives."""
    reasoning, answer, calls = whole = parse([text], tools=[schema or tool()], **options)
    assert exact(parse(text, tools=[schema or tool()], **options)) == exact(whole)
    return reasoning, answer, [arguments for _, arguments in calls]


MILK = {"title": "Milk", "body": "Two litres"}
CALL = xml(p("title", "Milk"), p("body", "Two litres"))
BODY = json.dumps({"name": "act", "arguments": MILK})
BARE = BODY.replace("arguments", "parameters")
WHOLE = {
    XML: CALL,
    JSON: f"<tool_call>\n{BODY}\n</tool_call>",
    NEMOTRON: f"<TOOLCALL>[{BODY}]</TOOLCALL>",
    MINIMAX: f"<tool_calls>\n{BODY}\n</tool_calls>",
}
tagged_forms = pytest.mark.parametrize("form", WHOLE, ids=lambda form: form.name)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Größe"}, "3.10", "3.10"),
        ({"$ref": "#/$defs/tree"}, "31", "31"),
        ({"$ref": "#/properties/title"}, "true", "true"),
        ({"allOf": [{"minLength": 1}, STRING]}, "3.10", "3.10"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "number"}]}, "3", 3),
        ({"const": "3.10"}, "3.10", "3.10"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["red"]}, '"red"', "red"),
        ({"enum": ["red"]}, "red ", "red"),
        ({"oneOf": [STRING | {"pattern": r"^[\p{L}\w-.]{3}$"}, INTEGER]}, "1234", 1234),
        (STRING, "10115", "10115"),
        (STRING, "None", "None"),
        (STRING, '"quoted"', '"quoted"'),
        (STRING, '{"a": 1}', '{"a": 1}'),
        (STRING, "\n  two\nlines \n", "\n  two\nlines \n"),
        (STRING, "", ""),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "array"]}, "(1)", "(1)"),
        ({"anyOf": [STRING, {"type": "null"}]}, "None", None),
        (STRING | {"nullable": True}, "null", None),
        ({"$ref": "#/$defs/Größe", "nullable": True}, "7", "7"),
        (INTEGER | {"enum": [1], "nullable": True}, "None", None),
        (INTEGER | {"description": None, "required": True}, "12345678901234567890123", 12345678901234567890123),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True}, "2", 2),
        ({"type": "number"}, "3.10", 3.1),
        ({"type": "boolean"}, "True", True),
        (ARRAY, "['small', 'large']", ["small", "large"]),
        (ARRAY, "('it\\'s', \"True\", 'a\"b\\x07', None,)", ["it's", "True", 'a"b\a', None]),
        (ARRAY, '["\\ud83d\\ude00\\/", "a,]"]', ["😀/", "a,]"]),
        (ARRAY | {"items": [STRING, INTEGER]}, '["1", 1]', ["1", 1]),
        (OBJECT, '{"gift": True}', {"gift": True}),
        (OBJECT, "{'gift': false, \"to\": None}", {"gift": False, "to": None}),
        (True, "7", 7),
        (True, "3.10", "3.10"),
        (True, "1e3", "1e3"),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, text, value):
    assert exact(read(xml(p("x", text)), tool({"x": schema}, **DEFINITIONS))) == exact(("", "", [{"x": value}]))


def kinds(**schemas):
    return [{"properties": {"kind": {"const": kind}, "x": x, "y": x}} for kind, x in schemas.items()]


@pytest.mark.parametrize(
    ("keywords", "value"),
    [
        ({"additionalProperties": STRING}, "7"),
        ({"additionalProperties": INTEGER, "patternProperties": {"^k": STRING}}, 7),
        ({"unevaluatedProperties": INTEGER, "patternProperties": {"^k": STRING}}, 7),
        ({"$ref": "#/definitions/all", "definitions": {"all": kinds(b=STRING)[0]}}, "7"),
        ({"allOf": kinds(b=STRING)}, "7"),
        ({"oneOf": kinds(a=STRING, b=INTEGER)}, 7),
        ({"anyOf": kinds(a=INTEGER, b=STRING)}, "7"),
        ({"if": {"properties": {"kind": {"const": "b"}}}, "then": kinds(b=INTEGER)[0], "else": kinds(a=STRING)[0]}, 7),
    ],
)
def test_types_may_come_from_anywhere_in_the_schema(keywords, value):
    text = xml(p("x", 7), p("kind", "b"), p("y", 7))
    assert exact(read(text, tool(**keywords))[2]) == exact([{"x": value, "kind": "b", "y": value}])


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (INTEGER, "many"),
        (INTEGER, "True"),
        (INTEGER, "1,000"),
        (INTEGER | {"maximum": 5}, "6"),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "1e999"),
        ({"enum": ["red"]}, "blue"),
        (ARRAY, "small, large"),
        (ARRAY, "['a' 'b']"),
        (ARRAY, "['a]"),
        (ARRAY, '["\\ud83d"]'),
        (ARRAY, '["C:\\new\\dir"]'),
        (ARRAY, "[" * 300 + "]" * 300),
        (ARRAY, "[" * 3000 + "]" * 3000),
        (ARRAY | {"items": STRING}, "[3.10]"),
        (OBJECT, '{"a": 1, "a": 2}'),
        (False, "1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_value_that_fits_in_no_reading_is_not_delivered(schema, text):
    assert read(call := xml(p("x", text)), tool({"x": schema})) == ("", call, [])


@pytest.mark.parametrize(
    "text",
    [
        xml("<parameter=title>\nMilk\n", p("body", "Two litres")),
        xml(p("title", "Milk"), "<parameter=body>\nTwo litres\n"),
        xml("<parameter=title>\nMilk\n<parameter=body>\nTwo litres\n"),
        xml("<parameter=title>Milk\n<parameter=body>Two litres</parameter>"),
        CALL.replace("\n</parameter>", "</parameter>"),
        CALL.replace("\n", ""),
        CALL.replace("\n<", "\n  <"),
        CALL.replace("</function>", ""),
        CALL.replace("=title", '="title"'),
        CALL.replace("\n</parameter>\n</function>\n", "</parameter></function>"),
    ],
)
def test_a_slip_in_the_layout_leaves_one_reading(text):
    assert read(text) == ("", "", [MILK])


TAGS = ["<tool_call>", "</tool_call>", "<function=act>", "</function>", "<parameter=body>", "</parameter>", "</think>"]


@pytest.mark.parametrize("tag", [*TAGS, "".join(TAGS), CALL.replace("\n", "")])
@pytest.mark.parametrize("place", ["Write {} here", "{} first", "One\nLast {}"])
def test_a_value_may_spell_the_forms_own_tags(tag, place):
    value = place.format(tag)
    for key in ("title", "body"):
        assert read(xml(p(key, value))) == ("", "", [{key: value}])
    assert read(xml(p("title", value), p("body", value))) == ("", "", [{"title": value, "body": value}])


@pytest.mark.parametrize("value", [f"Like this:\n{CALL}\nDone.", CALL, "a\n</parameter>\n</function>\n</tool_call>\nb"])
def test_a_value_may_quote_a_call(value):
    assert read(f"{xml(p('body', value))}\n{CALL}") == ("", "", [{"body": value}, MILK])


@pytest.mark.parametrize(
    "text",
    [
        xml(p("title", "Milk"), p("title", "Eggs")),
        xml(p("body", "No title")),
        xml("<parameter=title>\nMilk\n", p("other", "Two litres")),
        xml("<parameter=title>\nMilk", p("body", "Two litres")),
        xml("<parameter=title>\nMilk\n<parameter=body>Two litres\n</parameter>\n"),
        xml("<parameter=title>Milk<parameter=body>Two litres</parameter>"),
        "<tool_call><function=act><parameter=title>Milk</function></tool_call>",
        CALL.replace("=act", "=other"),
        CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"),
        CALL.removesuffix("</tool_call>") + "is the form.",
        '<tool_call>{"name": "act", "title": "Milk"}</tool_call>',
        '<tool_call>{"name": "act", "arguments": {"title": 3.10}}</tool_call>',
        '<tool_call>{"name": "act", "arguments": ["Milk"]}</tool_call>',
        '<tool_call>{"name": ["act"]}</tool_call>',
        '<tool_call>{"arguments": {}}</tool_call>',
        "<tool_call>[1]</tool_call>",
        "<tool_call></tool_call>",
    ],
)
def test_a_call_that_is_wrong_or_has_two_readings_stays_text(text):
    assert read(text, tool(required=["title"])) == ("", text, [])


@tagged_forms
def test_either_outer_tag_may_be_missing(form):
    for text in (WHOLE[form], WHOLE[form].removeprefix(form.opening), WHOLE[form].removesuffix(form.closing)):
        assert read(f"I will.\n\n{text}\n", form=form) == ("", "I will.", [MILK])


@tagged_forms
def test_a_call_that_a_limit_cuts_off_is_not_delivered(form):
    for length in range(len(whole := WHOLE[form])):
        assert parse([whole[:length]], tools=[tool()], form=form, turn_ended=False) == (
            "",
            whole[:length].strip("\n"),
            [],
        )
    assert read(whole, form=form, turn_ended=False) == ("", "", [MILK])


@tagged_forms
def test_prose_that_mentions_a_tag_stays_prose_and_streams(form):
    prose = f'Put {BODY} or <function=act> in {form.opening} and {form.closing}, not [{{"long": "answer'
    parser = ReplyParser(Part.ANSWER, calling=Calling(form, read_tools([tool()])))
    assert "".join(piece.text for piece in parser.feed(prose)) == prose
    assert read(f"{prose}\n{WHOLE[form]}\nDone.", form=form) == ("", f"{prose}Done.", [MILK])


@tagged_forms
def test_a_call_ends_reasoning_that_was_never_closed(form):
    call, options = WHOLE[form], {"form": form, "part": Part.REASONING}
    assert read(f"Hm.\n{call}\n{call}\n", **options) == ("Hm.", "", [MILK, MILK])
    assert read(f"{call}\nYes.\n{call}", **options) == (f"{call}\nYes.", "", [MILK])
    assert read(f"Hm.\n{call}", turn_ended=False, **options) == (f"Hm.\n{call}", "", [])
    for draft in (call, f"{call} No.", call[:48]):
        assert read(f"{draft}\n</think>\n\nNo.", **options) == (draft, "No.", [])
        assert read(f"{draft}\n</think>\n\n{call}", **options) == (draft, "", [MILK])


@pytest.mark.parametrize(
    ("form", "text", "count"),
    [
        (LLAMA, BARE, 1),
        (LLAMA, f"\n {BODY}\n", 1),
        (LLAMA, f"<|python_tag|>{BARE}; {BARE}", 2),
        (LLAMA, json.dumps({"type": "function", "name": "act", "parameters": MILK}), 1),
        (NEMOTRON, f"<TOOLCALL>[{BODY}, {BODY}]</TOOLCALL>", 2),
        (NEMOTRON, f"<TOOLCALL>[{json.dumps({'name': 'act', 'arguments': json.dumps(MILK)})}]</TOOLCALL>", 1),
        (MINIMAX, f"<tool_calls>\n{BODY}\n{BODY}\n</tool_calls>", 2),
        (MINIMAX, f"<tool_calls>\n{ {'arguments': MILK, 'name': 'act'} }\n</tool_calls>", 1),
        (JSON, CALL, 1),
    ],
)
def test_calls_in_json(form, text, count):
    assert read(text, form=form) == ("", "", [MILK] * count)


@pytest.mark.parametrize("text", [f"Like this:\n{BARE}", f"{BARE} is the form.", '{"name": "Ada"}', WHOLE[JSON]])
def test_bare_json_is_a_call_only_as_the_whole_answer(text):
    assert read(text, form=LLAMA) == ("", text, [])


def test_a_quoted_value_is_unquoted_only_where_the_schema_refuses_strings():
    text = '{"name": "act", "parameters": {"count": "3", "title": "3", "other": "3"}}'
    assert read(text, tool({"count": INTEGER}), form=LLAMA)[2] == [{"count": 3, "title": "3", "other": "3"}]


def test_a_wrong_call_does_not_cost_its_neighbours():
    wrong = '{"name": "act", "arguments": {"title": []}}'
    assert read(f"<TOOLCALL>[{wrong}, {BODY}]</TOOLCALL>", form=NEMOTRON) == ("", wrong, [MILK])


def test_a_stop_string_does_not_cut_a_call():
    assert read(f"{CALL}\nSo, Milk.", stop="Milk") == ("", "So, ", [MILK])


def test_a_reply_knows_whether_the_model_ended_the_turn():
    model = scripted_model(unclosed := CALL.removesuffix("\n</tool_call>"))
    ended = model.chat([user("Hi")], tools=[tool()])
    assert (ended.read().tool_calls[0].function.arguments, ended.finish) == (MILK, "tool_calls")
    cut = model.chat([user("Hi")], len(ended.tokens), tools=[tool()])
    assert (cut.read().content, cut.tool_calls, cut.finish) == (unclosed, [], "length")


def test_a_reply_that_may_make_one_call_ends_before_the_second():
    reply = scripted_model(f"{CALL}\n" * 5).chat([user("Hi")], tools=[tool()], parallel_tool_calls=False)
    assert len(reply.read().tool_calls) == 1
    assert len(reply.tokens) < len(CALL)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", "\n"),
        ("", "<tool_call> "),
        ("", '{"name": '),
        ("", '{"name": "act"} '),
        ("", "<function="),
        ("", CALL + " so "),
        ("", "<function=act><parameter=title>"),
        ("<function=act>\n<parameter=title>\n", "</function>\n</tool_call>\n"),
        ("<function=act>\n<parameter=title>\n", "</parameter>  "),
        ("<think>", CALL + "\n"),
    ],
)
def test_the_work_grows_with_the_length_and_no_faster(start, repeated, monkeypatch):
    def looks(count):
        seen, look = [], cursor.Cursor._character
        with monkeypatch.context() as patch:
            patch.setattr(cursor.Cursor, "_character", lambda self, index: seen.append(index) or look(self, index))
            parse(f"{start}{repeated * count}\n</parameter>\nx", tools=[tool()])
        return len(seen)

    assert looks(80) < 2.2 * looks(40)


def test_a_schema_never_reaches_for_another_document(tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps(STRING))
    with pytest.raises(DeltaportError, match=r"tool act .*other\.json"):
        read_tools([tool({"x": {"$ref": other.as_uri()}})])


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([tool({"x": {"type": "dict"}})], 'tool act .* "dict" is not valid'),
        ([tool({"x": {"$ref": "#/$defs/gone"}})], "gone"),
        ([tool({"x": {"const": sys}})], "not a valid JSON Schema"),
        ([tool(), tool({"x": STRING})], "two tools"),
        ([{"type": "web_search"}], "must have the form"),
    ],
)
def test_a_tool_that_cannot_be_checked_is_refused(tools, cause):
    with pytest.raises(DeltaportError, match=cause):
        read_tools(tools)
