import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.text.parser import Part
from tests.runtime.scripted import CALL, WEATHER
from tests.runtime.text.calls import parse

PARIS = ("get_weather", {"city": "Paris"})
JSON_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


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
        (f"{CALL}\n{CALL}", {"tools": [WEATHER], "parallel": False}, ("", "", [PARIS])),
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
