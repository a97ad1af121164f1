"""Sorts the text of a reply, as it arrives, into reasoning, the answer and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from runtime.errors import DeltaportError
from runtime.text.cursor import Cursor, Wait
from runtime.text.logprobs import Ledger, Logprob
from runtime.text.messages import ToolCall
from runtime.text.tools.forms import Form
from runtime.text.tools.schema import Toolbox

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Piece:
    """The next part of a reply. One of `text`, `reasoning` and `tool_call` is set."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None
    logprobs: tuple[Logprob, ...] = ()
    """If they were asked for: of the tokens whose first character in the answer is in `text`."""


class Part(Enum):
    OPENING = auto()
    """Nothing has been said yet, so the model may still start to reason."""
    REASONING = auto()
    ANSWER = auto()
    PLAIN = auto()
    """Completed text, which has no markup and keeps all its whitespace."""
    STOPPED = auto()


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may make."""

    form: Form
    tools: Toolbox
    parallel: bool = True
    withheld: tuple[str, ...] = ()
    """The names of tools that the prompt shows, but that must not be called."""
    held: bool = False
    """A grammar sees to it that each opening tag in the answer starts a call."""
    prose: bool = True
    """Whether a call may follow text."""


class ReplyParser:
    """Holds back what may yet become a call or a stop string, so the result is the same however the text is cut.

    Line breaks around a part belong to the markup and are dropped. Stop strings end the answer, not the reasoning.
    """

    def __init__(
        self, part: Part, stop: str | Sequence[str] = (), calling: Calling | None = None, begun: str = ""
    ) -> None:
        """`begun` is the start of the answer, which the caller wrote. It is read, and not said again."""
        self.part = part
        self.stop_string: str | None = None
        self._stop = [stop] if isinstance(stop, str) else list(stop)
        if "" in self._stop:
            raise DeltaportError("a stop string cannot be empty")
        self._calling, self._cursor = calling, Cursor()
        self._cursor.characters += begun
        self._begun, self._ledger = len(begun), Ledger()
        self._pieces: list[Piece] = []
        self._said: list[str] = []
        """Text that is not in a piece yet."""
        self._logprobs: list[Logprob] = []
        self._breaks: int | None = None
        """Line breaks that count only if more text follows. None at the start of a part."""
        self._reading = self._read()

    def feed(self, text: str, logprob: Logprob | None = None) -> list[Piece]:
        """`logprob` is that of the token which brought the text."""
        start = len(self._cursor.characters)
        self._cursor.characters += text
        self._ledger.add(logprob, range(start, start + len(text)))
        next(self._reading, None)
        self._flush()
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, turn_ended: bool) -> list[Piece]:
        """Releases the rest. A call may lack its last tag only if the model ended the turn, and was not cut off."""
        self._cursor.complete, self._cursor.turn_ended = True, turn_ended
        return self.feed("")

    def _read(self) -> Wait[None]:
        cursor = self._cursor
        if self.part is Part.OPENING:
            yield from cursor.take_space()
            if (yield from cursor.take(THINK)):
                self.part = Part.REASONING
            else:
                self.part, cursor.at = Part.ANSWER, 0
        if self.part is Part.REASONING:
            cursor.fence = END_THINK
            yield from self._read_part(stop=[])
            cursor.fence = ""
            if not (yield from cursor.take(END_THINK)):
                return
            self._begin(Part.ANSWER)
        yield from self._read_part(self._stop)

    def _read_part(self, stop: list[str]) -> Wait[None]:
        cursor = self._cursor
        tried = 0  # What failed as a call is text, also where it quotes another. So nothing is tried twice.
        while self.part is not Part.STOPPED:
            if cursor.at >= self._begun and (found := (yield from cursor.peek(*stop))):
                self.stop_string = found
                self._begin(Part.STOPPED)
                return
            if self._calling and (yield from self._may_call(self._calling, tried)):
                start = cursor.at
                calls = yield from self._read_calls(self._calling)
                if any(isinstance(call, ToolCall) for call in calls):
                    self._deliver(calls, start, self._calling.parallel)
                    continue
                tried, cursor.at = cursor.at, start
            if not (character := (yield from cursor.take_one())):
                return
            self._say(character)

    def _may_call(self, calling: Calling, tried: int) -> Wait[bool]:
        if not calling.prose and self._breaks is not None:
            return False
        if self._cursor.at >= tried:
            return True
        return calling.held and self.part is Part.ANSWER and bool((yield from self._cursor.peek(calling.form.opening)))

    def _read_calls(self, calling: Calling) -> Wait[list[ToolCall | str]]:
        """Within reasoning, calls are drafts unless the turn ends with them."""
        calls: list[ToolCall | str] = []
        while more := (yield from calling.form.read(self._cursor, calling.tools, first=self._breaks is None)):
            calls += more
            if self.part is not Part.REASONING:
                return calls
            yield from self._cursor.take_space()
            if (yield from self._cursor.ends_turn()):
                return calls
        return []

    def _deliver(self, calls: list[ToolCall | str], start: int, parallel: bool) -> None:
        for call in calls:
            self._begin(Part.ANSWER)
            if isinstance(call, str):
                start += self._cursor.since(start).index(call) + len(call)
                logprobs = self._ledger.take(range(start - len(call), start))
                self._pieces.append(Piece(text=call, logprobs=tuple(logprobs)))
                continue
            self._pieces.append(Piece(tool_call=call))
            if not parallel:
                self._begin(Part.STOPPED)
                return

    def _say(self, character: str) -> None:
        if (end := self._cursor.at) <= self._begun:
            self._breaks = 0
        elif character != "\n" or self.part is Part.PLAIN:
            self._said.append(text := "\n" * (self._breaks or 0) + character)
            if self.part is not Part.REASONING:
                self._logprobs += self._ledger.take(range(end - len(text), end))
            self._breaks = 0
        elif self._breaks is not None:
            self._breaks += 1

    def _begin(self, part: Part) -> None:
        self._flush()
        self.part, self._breaks = part, None

    def _flush(self) -> None:
        if text := "".join(self._said):
            reasons = self.part is Part.REASONING
            self._pieces.append(Piece(reasoning=text) if reasons else Piece(text, logprobs=tuple(self._logprobs)))
            self._said, self._logprobs = [], []
