"""The grammar of a custom tool, whose one argument is a text such as a patch."""

import json
import re
from typing import TYPE_CHECKING

from runtime.errors import DeltaportError

if TYPE_CHECKING:
    from llguidance import LLMatcher

INPUT = "input"
"""The one parameter of the function that stands for a custom tool."""
MAX_BYTES = 50_000
MAX_PARTS = 300
"""Rules, terminals and groups. llguidance compiles them by recursion, and a chain of 400 overflows a 1 MiB stack."""

_NO_SYNTAX = re.compile(r'(?:#|//).*|"(?:\\.|[^"\\])*+"?|/(?:\\.|[^/\\])++/?')
"""A comment, a string or a regular expression."""
_EXTENSION = re.compile(r"[<@].*|%(?!import|ignore)\w+|^[ \t?!]*+[\w.-]++[ \t]*+\[.*", re.MULTILINE)
"""llguidance's tokens, references, directives and options of a rule. They would act on more than the tool's input."""


class InputGrammar:
    """Compiled alone, so it is known to be whole before a reply's grammar takes it in."""

    def __init__(self, tool: str, syntax: str, definition: str) -> None:
        require_small(tool, definition)
        self.regex = _between_slashes(definition) if syntax == "regex" else None
        self.lark = f"start: {self.regex}" if self.regex else definition
        try:
            self._matcher = _compile(self.lark)
        except ValueError as error:
            raise _refusal(tool, str(error)) from None

    def fits(self, text: str) -> bool:
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def require_small(tool: str, definition: str) -> None:
    if len(definition.encode()) > MAX_BYTES:
        raise _refusal(tool, f"it has more than {MAX_BYTES:,} bytes")


def _refusal(tool: str, reason: str) -> DeltaportError:
    return DeltaportError(f"the grammar of the tool {tool} cannot be enforced: {reason}")


def _between_slashes(pattern: str) -> str:
    escaped = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], pattern)
    return f"/{escaped or '()'}/"


def _compile(lark: str) -> LLMatcher:
    """A matcher whose tokens are bytes. Raises ValueError with the reason why there is none."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer  # Other tools have no use for it.

    syntax = _NO_SYNTAX.sub("", lark)
    if extension := _EXTENSION.search(syntax):
        raise ValueError(f"it has {extension[0].strip()[:40]}, which is not supported")
    if sum(map(syntax.count, ":([")) > MAX_PARTS:
        raise ValueError(f"it has more than {MAX_PARTS} rules, terminals and groups")
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})  # Given bare, a text that is JSON is read as such.
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        lines = (line.strip() for line in matcher.get_error().splitlines() if not re.match(r"\s*(\d+ \||\^|$)", line))
        raise ValueError(" ".join(line[:200] for line in lines)[:500])
    trial = matcher.deep_copy()
    trial.compute_bitmask()
    if trial.is_error():
        raise ValueError("no text fits it, or it is too complex")
    return matcher
