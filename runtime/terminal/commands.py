"""What the terminal chat does with an entry: a message for the model, or a /command."""

import re
from collections.abc import Callable

from runtime.conversation import Conversation
from runtime.errors import DeltaportError
from runtime.reply import Reply
from runtime.terminal.console import note, show

HELP = """\
/system [TEXT|off]  show, set or remove the system prompt
/think [on|off|N]   turn reasoning on or off, or allow it N tokens
/set [NAME VALUE]   show or change sampling, as in /set temperature 0.7
/image FILE         add a picture to the next message
/retry              answer the last message again
/clear              start a new chat with the same system prompt
/save FILE          save the chat
/load FILE          resume a saved chat
/exit               leave (or Ctrl-D)
Ctrl-J or Alt-Enter starts a new line. Ctrl-C stops a reply.
To send a message that looks like a command, start it with //."""
SETTINGS: dict[str, type] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed"), int),
}
CUT_SHORT = {None: "stopped", "length": "reached --max-tokens", "context": "the context is full"}


def handle(chat: Conversation, entry: str) -> None:
    if command := re.fullmatch(r"(/[a-z]+)(\s.*)?", entry, re.DOTALL):
        if command[1] not in COMMANDS:
            raise DeltaportError(f"there is no command {command[1]}. /help lists them")
        COMMANDS[command[1]](chat, (command[2] or "").strip())
    elif entry.strip():
        answer(chat, entry[1:] if re.match(r"//[a-z]", entry) else entry)


def answer(chat: Conversation, text: str | None) -> Reply:
    """Streams the reply to `text`, or a new reply to the last message. Ctrl-C ends it and keeps what was said."""
    if text is not None and not chat.model.tokenizer.template:
        chat.messages, chat.dropped = [], []  # A base model knows no turns.
    dropped = len(chat.dropped)
    with chat.ask(text) as reply:
        try:
            show(reply)
        except KeyboardInterrupt:
            reply.close()
    note(_summary(reply))
    if turns := sum(message.role == "user" for message in chat.dropped[dropped:]):
        note(f"The context was full, so the oldest {_count(turns, 'turn')} had to be dropped. --context sets its size.")
    return reply


def _summary(reply: Reply) -> str:
    facts = [
        f"{_count(len(reply.tokens), 'token')} at {reply.tokens_per_second:.1f} tok/s",
        f"first after {reply.first_token_seconds:.2f} s",
        f"{reply.reused:,} of {reply.prompt_tokens:,} prompt tokens reused",
    ]
    facts = facts if reply.tokens else ["no tokens"]
    if reply.finish in CUT_SHORT:
        facts.append(CUT_SHORT[reply.finish])
    return f"[{', '.join(facts)}]"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _system(chat: Conversation, text: str) -> None:
    if text:
        chat.system = None if text == "off" else text
    note(f"System prompt: {chat.system}" if chat.system else "There is no system prompt.")


def _think(chat: Conversation, setting: str) -> None:
    if not (setting in ("", "on", "off") or setting.isdecimal()):
        raise DeltaportError("/think takes on, off or a number of tokens")
    if not chat.model.can_think:
        raise DeltaportError("this model's chat template does not provide for reasoning")
    budget = int(setting) if setting.isdecimal() else None
    chat.think = (setting != "off" and budget != 0) if setting else not chat.think
    chat.options["reasoning_budget"] = budget or None
    note(f"Reasoning is {'on' if chat.think else 'off'}{f', for up to {budget:,} tokens' if budget else ''}.")


def _set(chat: Conversation, argument: str) -> None:
    name, _, text = argument.partition(" ")
    options = {key: chat.options[key] for key in SETTINGS if chat.options.get(key) is not None}
    if argument:
        if (name := name.replace("-", "_")) not in SETTINGS:
            raise DeltaportError(f"/set takes one of {', '.join(SETTINGS)}, and a number or `default`")
        try:
            options[name] = None if text.strip() == "default" else SETTINGS[name](text)
        except ValueError:
            raise DeltaportError(f"{name} takes a {'whole ' * (SETTINGS[name] is int)}number, or `default`") from None
    sampling = chat.model.sampling(bool(chat.think), **options)  # which refuses a value out of range
    chat.options |= options
    note(", ".join(f"{key} {getattr(sampling, key)}" for key in SETTINGS if getattr(sampling, key) is not None))


def _image(chat: Conversation, argument: str) -> None:
    chat.attach(_file(argument, "photo.jpg"))
    note(f"The next message will show {_count(len(chat.attached), 'picture')}.")


def _retry(chat: Conversation, _: str) -> None:
    if chat.options.get("seed") is not None:
        chat.options["seed"] += 1  # The same seed would give the same reply.
    answer(chat, None)


def _clear(chat: Conversation, _: str) -> None:
    chat.clear()
    note("This is a new chat.")


def _save(chat: Conversation, argument: str) -> None:
    chat.save(file := _file(argument))
    note(f"Saved {_count(len(chat.dropped + chat.messages), 'message')} to {file}.")


def load(chat: Conversation, argument: str) -> None:
    resumed = chat.load(file := _file(argument))
    state = (
        "" if resumed or not chat.messages else " No saved state fits this model, so the next reply reads them first."
    )
    note(f"Loaded {_count(len(chat.dropped + chat.messages), 'message')} from {file}.{state}")
    for message in chat.messages[-2:]:
        note(f"{message.role}: {'[picture] ' * len(message.pictures or ())}{message.content or ''}")


def _file(argument: str, example: str = "chat.json") -> str:
    if not (name := argument.strip("\"'")):  # Explorer's "Copy as path" adds quotes.
        raise DeltaportError(f"name a file, such as {example}")
    return name


def _exit(chat: Conversation, _: str) -> None:
    raise EOFError


COMMANDS: dict[str, Callable[[Conversation, str], None]] = {
    "/system": _system,
    "/think": _think,
    "/set": _set,
    "/image": _image,
    "/retry": _retry,
    "/clear": _clear,
    "/save": _save,
    "/load": load,
    "/help": lambda chat, _: note(HELP),
    "/exit": _exit,
    "/quit": _exit,
}
