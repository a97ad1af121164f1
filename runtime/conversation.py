"""A chat that keeps its own history, makes room when the context fills, and can be saved."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runtime.errors import DeltaportError
from runtime.model import Model
from runtime.reply import Reply
from runtime.text.gallery import TooManyPictures
from runtime.text.messages import Message, Shown, Tool
from runtime.text.pictures import Picture, Source
from runtime.text.prompt import UNKNOWN, PromptTooLong
from runtime.text.saved import SavedChat, read_state


class Conversation:
    def __init__(self, model: Model, system: str | None = None, think: bool | None = None, **options: Any) -> None:
        """`options` are passed on to `Model.chat`."""
        self.model, self.system, self.think, self.options = model, system, think, options
        self.messages: list[Message] = []
        """What the model sees after the system prompt."""
        self.dropped: list[Message] = []
        """The oldest turns, which no longer fit in the context. They are still saved."""
        self.attached: list[Picture] = []
        """The pictures that the next question will show."""
        self._ran_out: Message | None = None
        """The latest reply, if it filled the context."""

    @contextmanager
    def ask(self, text: str | None = None, images: Iterable[Source] = ()) -> Iterator[Reply]:
        """Starts the reply to `text` and the `images` before it, or without either a new reply to the last question.

        The history gets as much of the reply as the `with` block reads. If the reply cannot start, nothing changes.
        """
        pictures = [Picture.of(image, paths=True) for image in images]
        if retries := text is None and not pictures:
            if not (starts := _turn_starts(self.messages)):
                raise DeltaportError("there is no question to answer again")
            history = self.messages[: starts[-1] + 1]
        else:
            history = [*self.messages, _question(text or "", self.attached + pictures)]
        first = self._first_kept(history)
        reply = self.model.chat(self._with_system(history[first:]), think=self.think, **self.options)
        self.attached = self.attached if retries else []
        try:
            yield reply
        finally:
            self.dropped += history[:first]
            self.messages = [*history[first:], reply.message]
            self._ran_out = self.messages[-1] if reply.finish == "context" else None
            reply.close()

    def attach(self, image: Source) -> None:
        """Adds a picture to the next question. One that the model cannot read is refused now."""
        pictures = [*self.attached, Picture.of(image, paths=True)]
        self.model.count_tokens([_question("", pictures)])
        self.attached = pictures

    def clear(self) -> None:
        """Forgets every turn, and keeps the system prompt."""
        self.messages, self.dropped, self.attached = [], [], []

    def save(self, file: str | Path) -> None:
        chat = SavedChat(system=self.system, think=self.think, dropped=self.dropped, messages=self.messages)
        try:
            messages = self._with_system([*self.messages, Message(role="user", content=UNKNOWN)])
            next_prompt = self.model.tokenizer.encode_chat(messages, self._tools, **self._variables)
        except DeltaportError:  # The messages are worth saving even if this template refuses them.
            next_prompt = []
        chat.write(Path(file).expanduser(), self.model.in_turn(lambda decoder: decoder.export_state(next_prompt)))

    def load(self, file: str | Path) -> bool:
        """Returns whether the saved state could be used too. If not, the next reply reads the history first."""
        file = Path(file).expanduser()
        chat = SavedChat.read(file)
        state = read_state(file)
        resumed = bool(state) and self.model.in_turn(lambda decoder: decoder.import_state(state))
        self.system, self.think = chat.system, chat.think if self.model.can_think else None
        self.dropped, self.messages = list(chat.dropped), list(chat.messages)
        return resumed

    def _first_kept(self, history: list[Message]) -> int:
        """The index from which the history leaves room for a reply.

        Dropping a turn changes every later state. So half the context is freed at once, and not a turn each time.
        """
        context, starts = self.model.context, _turn_starts(history)
        ran_out = any(message is self._ran_out for message in self.messages[-1:])
        room = context if ran_out else min(self.options.get("max_tokens") or context, context // 4)
        if len(starts) == 1 or self._fits(history, context - room):
            return 0
        turn = bisect_left(starts[:-1], True, key=lambda start: self._fits(history[start:], context // 2))
        return starts[turn]

    def _fits(self, history: list[Message], limit: int) -> bool:
        try:
            self.model.tokenizer.chat_prompt(self._with_system(history), limit + 1, self._tools, **self._variables)
        except PromptTooLong, TooManyPictures:
            return False
        return True

    @property
    def _tools(self) -> Sequence[Tool]:
        return self.options.get("tools") or ()

    @property
    def _variables(self) -> dict[str, Any]:
        return self.model.tokenizer.template_variables(self.think, self.options.get("template_variables"))

    def _with_system(self, history: list[Message]) -> list[Message]:
        return [Message(role="system", content=self.system), *history] if self.system else history


def _question(text: str, pictures: list[Picture]) -> Message:
    return Message(role="user", content=text, pictures=[Shown(picture=each) for each in pictures] or None)


def _turn_starts(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.role == "user"]
