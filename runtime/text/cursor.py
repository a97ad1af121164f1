"""Lets a parser read a reply as if it were all there. Where it is not yet, the parser's generator pauses."""

from collections.abc import Callable, Generator

type Wait[T] = Generator[None, None, T]
"""Yields whenever it needs more text, and then returns its result."""


class Cursor:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.at = 0
        """The position, which a parser may set back."""
        self.complete = False
        """No more text will come."""
        self.turn_ended = False
        """The model itself ended the text, and no limit did."""
        self.fence = ""
        """A tag at which the text seems to end."""

    @property
    def starts_line(self) -> bool:
        return self.at == 0 or self.characters[self.at - 1] == "\n"

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.at])

    def peek(self, *options: str) -> Wait[str]:
        """The first of the options that stands here, or ""."""
        for option in options:
            for index, wanted in enumerate(option, self.at):
                if (yield from self._character(index)) != wanted:
                    break
            else:
                return option
        return ""

    def take(self, *options: str) -> Wait[str]:
        found = yield from self.peek(*options)
        self.at += len(found)
        return found

    def take_one(self, accepts: Callable[[str], bool] = bool) -> Wait[str]:
        """The next character, or "" if it is not accepted or the text ends."""
        character = yield from self._character(self.at)
        if not character or not accepts(character) or (self.fence and (yield from self.peek(self.fence))):
            return ""
        self.at += 1
        return character

    def take_while(self, accepts: Callable[[str], bool]) -> Wait[str]:
        start = self.at
        while (yield from self.take_one(accepts)):
            pass
        return self.since(start)

    def take_space(self) -> Wait[str]:
        return self.take_while(str.isspace)

    def seek(self, *options: str) -> Wait[str]:
        """Moves on to the nearest of the options and returns it, or to the end and returns ""."""
        while not (found := (yield from self.peek(*options))) and (yield from self.take_one()):
            pass
        return found

    def ends_turn(self) -> Wait[bool]:
        return not (yield from self._character(self.at)) and self.turn_ended

    def _character(self, index: int) -> Wait[str]:
        while index >= len(self.characters):
            if self.complete:
                return ""
            yield
        return self.characters[index]
