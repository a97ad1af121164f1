"""What a terminal shows of a reply, in a terminal emulator."""

import io
import re
import sys

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.terminal.console import show
from runtime.text.markdown import PARSER, split_settled
from runtime.text.parser import Piece


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        pyte.Stream(screen := pyte.HistoryScreen(40, 12)).feed(self.getvalue().replace("\n", "\r\n"))
        scrolled = ["".join(line[column].data for column in range(40)) for line in screen.history.top]
        return screen, "\n".join(line.rstrip() for line in [*scrolled, *screen.display]).strip()


@pytest.fixture
def shown(monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "40", "LINES": "12"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)

    def shown(pieces):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal := Terminal())
            show(Piece(text=text) for text in pieces)
        return terminal

    return shown


def test_markdown_is_rendered_and_html_stays_text(shown):
    screen, text = shown("A **bold** <b>word</b>\nand more\n\n- one\n- two\n\n```python\nx = 1\n```").screen()
    assert re.fullmatch(r"A bold <b>word</b>\nand more\n+ • one\n • two\n+x = 1", text)
    assert [screen.buffer[0][column].bold for column in (0, 2)] == [False, True]


def test_it_shows_before_the_reply_ends_and_a_long_block_shows_once(shown):
    def pieces():
        yield "First.\n\n```\n"
        assert "First." in sys.stdout.screen()[1]
        yield from (f"line {number}\n" for number in range(30))

    assert re.findall(r"line (\d+)", shown(pieces()).screen()[1]) == list(map(str, range(30)))


def test_a_redraw_amid_a_finished_block_neither_erases_nor_repeats_a_line(shown, monkeypatch):
    monkeypatch.setattr("runtime.terminal.markdown.REDRAWS", 5000)
    screen = shown(f"```python\nline {2 * number}\nline {2 * number + 1}\n```\n\n" for number in range(20)).screen()[1]
    assert re.findall(r"line (\d+)", screen) == list(map(str, range(40)))


def test_no_control_character_of_the_models_reaches_the_terminal(shown):
    written = shown(
        ["\x1b]0;title\x07\x9b2J &#27;[31m&#x9b; [a](http://x/\x1b[5m) `\x1b[7m`\r\n```\n\x1b[9m"]
    ).getvalue()
    assert not re.search("\x07|\x9b|\x1b(]|\\[(31|5|7|9)m)", written)
    assert "title" in written


LINES = ["", "text", "# head", "- a", "  b", "1. c", "2", "```", "> q", "a | b", "--|--", "===", "    code"]


@settings(derandomize=True, database=None, max_examples=200)
@given(st.lists(st.sampled_from(LINES), max_size=12), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 5))
def test_a_text_in_pieces_renders_as_the_whole_does(lines, end, step):
    text, html, rest = end.join(lines), "", ""
    for start in range(0, len(text), step):
        settled, rest = split_settled(rest + text[start : start + step])
        html += PARSER.render(settled)
    assert html + PARSER.render(rest) == PARSER.render(text)
