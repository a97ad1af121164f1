"""Chats with a bundle in the terminal."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from runtime.conversation import Conversation
from runtime.errors import DeltaportError, Parse, printable, run_command
from runtime.generation.sampling import Sampling
from runtime.model import SamplingOptions
from runtime.places import home
from runtime.terminal import commands
from runtime.terminal.console import is_terminal, note, read_entries, read_lines
from runtime.terminal.options import add_model_options, describe_model, load_model, positive, use_utf8
from runtime.text.pictures import Picture

BASE_MODEL_TOKENS = 256
"""A base model may never stop by itself."""


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m runtime.chat", description=__doc__)
    add_model_options(parser)
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="answer this one message and exit; - reads it from standard input")
    add("--image", action="append", default=[], metavar="FILE", help="a picture for the first message; may be repeated")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--load", metavar="FILE", help="resume a saved chat")
    add("--no-history", dest="history", action="store_false", help="do not keep what you type for later chats")
    add("--think", action=BooleanOptionalAction, help="reason before answering (default: as the template has it)")
    add("--reasoning-budget", type=positive, metavar="N", help="reason for at most N tokens")
    add("--max-tokens", type=positive, metavar="N", help="the longest reply (default: until the context is full)")
    add = parser.add_argument_group("sampling", "The defaults come from the checkpoint.").add_argument
    add("--temperature", type=float, metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; 0 is off")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="skip tokens less than P times as likely as the best")
    add("--presence-penalty", type=float, metavar="X", help="lower the logits of tokens already in the reply")
    add("--repetition-penalty", type=float, metavar="X", help="make tokens of the prompt and the reply less likely")
    add("--seed", type=int, metavar="N", help="make replies repeatable")
    return parser


def converse(chat: Conversation, history: Path | None) -> None:
    """A person sees an error and goes on. A script in a pipe also learns of it from the exit status."""
    failed = False
    for entry in read_entries(commands.COMMANDS, history):
        try:
            commands.handle(chat, entry)
        except (DeltaportError, OSError) as error:
            print(printable(f"error: {error}"), file=sys.stderr)
            failed = True
        except KeyboardInterrupt:
            note("[stopped]")
        except EOFError:
            break
    if failed and not is_terminal(sys.stdin):
        sys.exit(1)


def main(parse: Parse = ArgumentParser.parse_args) -> None:
    use_utf8()
    arguments = parse(make_parser())
    prompt = "\n".join(read_lines()) if arguments.prompt == "-" else arguments.prompt
    if prompt is not None and not prompt.strip():
        raise DeltaportError("the prompt is empty")
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    sampling = {name: given[name] for name in SamplingOptions.__annotations__ if name in given}
    Sampling(**sampling)  # Refuses bad values before the long load, as the next line does for missing files.
    pictures = [Picture.of(file, paths=True) for file in arguments.image]

    model = load_model(arguments)
    note(describe_model(model))
    max_tokens = arguments.max_tokens
    if not model.tokenizer.template:
        note("This model has no chat template, so it continues the text of each message.")
        max_tokens = max_tokens or BASE_MODEL_TOKENS
    chat = Conversation(model, max_tokens=max_tokens, reasoning_budget=arguments.reasoning_budget, **sampling)
    if arguments.load:
        commands.load(chat, arguments.load)
    for picture in pictures:
        chat.attach(picture)
    if arguments.system is not None:
        chat.system = arguments.system
    if arguments.think is not None or arguments.reasoning_budget:
        chat.think = arguments.think is not False
        model.tokenizer.template_variables(chat.think)  # Refuses a model that cannot reason.

    if prompt is None:
        if is_terminal(sys.stdin):
            note("Type a message, or /help.")
        converse(chat, home() / "history" if arguments.history else None)
    elif commands.answer(chat, prompt).finish is None:
        raise KeyboardInterrupt


if __name__ == "__main__":
    run_command(main)
