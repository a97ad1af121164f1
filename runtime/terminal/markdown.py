"""Draws a reply's Markdown as it streams. Finished blocks scroll away, and only the last is drawn again."""

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown
from rich.segment import SegmentLines
from rich.syntax import Syntax

from runtime.errors import printable
from runtime.text.markdown import PARSER, split_settled

REDRAWS = 10
"""In a second. Each takes time from the model."""


class _Code(CodeBlock):
    """Without padding, which would be copied with it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Blocks(Markdown):
    elements = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # a link shows its address, and hides none in a control sequence
        self.parsed = PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            token.type = "hardbreak" if token.type == "softbreak" else token.type


class MarkdownScreen:
    def __init__(self) -> None:
        self._console, self._open = Console(), ""
        self._live = Live(
            self,
            console=self._console,
            refresh_per_second=REDRAWS,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def write(self, text: str) -> None:
        self._live.start()
        self._open += printable(text)
        if "\n" in text:
            settled, self._open = split_settled(self._open)
            if settled.strip():
                with self._live._lock:  # a print moves the cursor by the last redraw's height, so none may come between
                    self._console.print(_Blocks(settled))
                    self._console.line()

    def close(self) -> None:
        last, self._open = self._open, ""
        self._live.stop()
        self._console.print(_Blocks(last))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """The end of the open block, as only what is on the screen can be drawn again."""
        lines = console.render_lines(_Blocks(self._open), options, pad=False)
        yield SegmentLines(lines[-max(1, console.height - 2) :], new_lines=True)
