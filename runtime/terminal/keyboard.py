"""Entries that a person types."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent


def typed_entries(commands: Iterable[str], history: Path | None) -> Iterator[str]:
    if history:
        history.parent.mkdir(parents=True, exist_ok=True)
        history.touch(0o600)
    keys = KeyBindings()

    @keys.add("c-j")
    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.validate_and_handle()

    session: PromptSession[str] = PromptSession(
        "> ",
        history=FileHistory(history) if history else None,
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # Ctrl-C drops the entry, and not the chat.
                yield session.prompt()
