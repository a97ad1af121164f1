"""Sorts the text of a reply, as it arrives, into reasoning, the answer and tool calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from runtime.errors import DeltaportError
from runtime.text.messages import Tool, ToolCall
from runtime.text.tools import parse_call

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class Piece:
    """The next part of a reply. One of the fields is set."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


class Part(Enum):
    OPENING = auto()
    """Nothing has been said yet, so the model may still start to reason."""
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()
    PLAIN = auto()
    """Completed text, which has no markup and keeps all its whitespace."""
    STOPPED = auto()


class ReplyParser:
    """Holds back what may yet become a tag or a stop string, so the result is the same however the text is cut.

    Line breaks around a part belong to the markup and are dropped. Stop strings end the answer, not the reasoning.
    """

    def __init__(
        self, part: Part, stop: str | Sequence[str] = (), tools: Sequence[Tool] = (), one_call: bool = False
    ) -> None:
        self.part = part
        self._stop = [stop] if isinstance(stop, str) else list(stop)
        if "" in self._stop:
            raise DeltaportError("a stop string cannot be empty")
        self._tools, self._one_call = tools, one_call
        self._held = ""
        self._fresh = True

    def feed(self, text: str, last: bool = False) -> Iterator[Piece]:
        self._held += text
        if self.part is Part.OPENING:
            opening = self._held.lstrip()
            if opening.startswith(THINK):
                self.part, self._held = Part.REASONING, opening.removeprefix(THINK)
            elif last or not THINK.startswith(opening):
                self.part = Part.ANSWER
        while self.part not in (Part.OPENING, Part.STOPPED):
            if self._fresh and self.part in (Part.REASONING, Part.ANSWER):
                self._held = self._held.lstrip("\n")
                self._fresh = not self._held
            endings = self._endings()
            found = [(at + len(ending), at, ending) for ending in endings if (at := self._held.find(ending)) >= 0]
            if not found:
                if last and self.part is Part.CALL:  # A call that was cut off is only text.
                    self._held = CALL + self._held
                yield from self._release(len(self._held) if last else self._safe_length(endings))
                return
            end, start, ending = min(found)
            before, self._held = self._held[:start], self._held[end:]
            yield from self._end_part(before, ending)

    def _endings(self) -> list[str]:
        if self.part is Part.REASONING:
            return [END_THINK]
        if self.part is Part.CALL:
            return [END_CALL]
        return [*self._stop, CALL] if self._tools else self._stop

    def _safe_length(self, endings: list[str]) -> int:
        """How much of the held text is sure to belong to this part."""
        if self.part is Part.CALL:
            return 0
        held = self._held
        tails = range(max(len(held) - max(map(len, endings), default=0), 0), len(held))
        return next((at for at in tails if any(ending.startswith(held[at:]) for ending in endings)), len(held))

    def _release(self, length: int) -> Iterator[Piece]:
        text = self._trim(self._held[:length])
        self._held = self._held[len(text) :]
        if text:
            yield self._piece(text)

    def _end_part(self, text: str, ending: str) -> Iterator[Piece]:
        self._fresh = True
        if self.part is Part.CALL:
            call = parse_call(text, self._tools)
            self.part = Part.STOPPED if call and self._one_call else Part.ANSWER
            yield Piece(tool_call=call) if call else Piece(text=CALL + text + END_CALL)
            return
        if text := self._trim(text):
            yield self._piece(text)
        if self.part is Part.REASONING:
            self.part = Part.ANSWER
        else:
            self.part = Part.STOPPED if ending in self._stop else Part.CALL

    def _trim(self, text: str) -> str:
        return text if self.part is Part.PLAIN else text.rstrip("\n")

    def _piece(self, text: str) -> Piece:
        return Piece(reasoning=text) if self.part is Part.REASONING else Piece(text=text)
