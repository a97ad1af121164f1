import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.text.parser import Part, ReplyParser
from runtime.text.tools import parse_call
from tests.runtime.scripted import CALL, WEATHER

PARIS = ("get_weather", {"city": "Paris"})
JSON_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


def parse(chunks, part=Part.OPENING, **options):
    parser = ReplyParser(part, **options)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + list(parser.feed("", last=True))
    calls = [(p.tool_call.function.name, p.tool_call.function.arguments) for p in pieces if p.tool_call]
    return "".join(p.reasoning for p in pieces), "".join(p.text for p in pieces), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("\n  indented\n\ncode\n", {}, ("", "  indented\n\ncode", [])),
        ("Hm.\n</think>\n\nYes.", {"part": Part.REASONING}, ("Hm.", "Yes.", [])),
        ("\n<think>\nHm.\n</think>\n\nYes.", {}, ("Hm.", "Yes.", [])),
        ("Cut off </thi", {"part": Part.REASONING}, ("Cut off </thi", "", [])),
        ("<thi", {}, ("", "<thi", [])),
        ("Write <think> first.", {}, ("", "Write <think> first.", [])),
        ("One END two", {"stop": "END"}, ("", "One ", [])),
        ("One EN", {"stop": "END"}, ("", "One EN", [])),
        ("END</think>a END b", {"part": Part.REASONING, "stop": ["END"]}, ("END", "a ", [])),
        ("\n<think>x\n", {"part": Part.PLAIN}, ("", "\n<think>x\n", [])),
        (f"Let me look.\n\n{CALL}\n{JSON_CALL}", {"tools": [WEATHER]}, ("", "Let me look.", [PARIS, PARIS])),
        (f"{CALL}\n{CALL}", {"tools": [WEATHER], "one_call": True}, ("", "", [PARIS])),
        (CALL, {}, ("", CALL, [])),
        (CALL[:40], {"tools": [WEATHER]}, ("", CALL[:40], [])),
        ("<tool_call>", {"tools": [WEATHER]}, ("", "<tool_call>", [])),
        ("<tool_call>{oops}</tool_call>", {"tools": [WEATHER]}, ("", "<tool_call>{oops}</tool_call>", [])),
    ],
)
def test_sorts_a_reply_into_its_parts(text, options, expected):
    assert parse([text], **options) == parse(text, **options) == expected


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, "\n", " ", "a", "b", "<"])),
    st.sampled_from([Part.OPENING, Part.REASONING, Part.PLAIN]),
    st.lists(st.text("ab\n<", min_size=1, max_size=3), max_size=2),
)
def test_the_result_does_not_depend_on_how_the_text_is_cut(chunks, part, stop):
    options = {"stop": stop, "tools": [] if part is Part.PLAIN else [WEATHER]}
    whole = "".join(chunks)
    assert parse(chunks, part, **options) == parse([whole], part, **options) == parse(whole, part, **options)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "10115", "10115"),
        ({"type": "string"}, "  two\nlines </parameter> x\n", "  two\nlines </parameter> x\n"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "10115", 10115),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        (True, "7", 7),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(schema, text, value):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": schema}}}}
    body = f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n<parameter=y>\nz\n</parameter>\n</function>"
    arguments = parse_call(body, [tool]).function.arguments
    assert arguments == {"x": value, "y": "z"}
    assert type(arguments["x"]) is type(value)


@pytest.mark.parametrize("body", ["<function=f><parameter=x>1</function>", "[1]", '{"arguments": {}}', ""])
def test_a_malformed_call_is_not_a_call(body):
    assert parse_call(body, [WEATHER]) is None
