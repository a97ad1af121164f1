"""Command-line options and output settings that the commands share."""

import io
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from runtime.engine.choice import AUTO
from runtime.errors import printable
from runtime.generation.prefixes import STATE_BUDGET
from runtime.model import Model
from runtime.providers.table import PROVIDERS
from runtime.text.gallery import IMAGE_TOKENS


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def adapter(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def add_model_options(parser: ArgumentParser, optional: bool = False) -> None:
    """Adds the bundle's folder, as `bundle`, and the options of `Model.load`."""
    parser.add_argument("bundle", metavar="DIR", nargs="?" if optional else None, help="a bundle's folder")
    group = parser.add_argument_group("loading")
    add = group.add_argument
    add("--provider", choices=(AUTO, *PROVIDERS), default=AUTO, help="auto takes the fastest, and no other falls back")
    add("--adapter", type=adapter, help="a GPU's index or a part of its name, as the doctor lists them")
    add("--context", type=positive, metavar="N", help="tokens of prompt and reply (default: the most that fit)")
    add("--threads", type=positive, metavar="N", help="CPU threads")
    add("--no-speculate", dest="speculate", action="store_false", help="decode one token at a time")
    add("--state-budget", type=positive, default=STATE_BUDGET >> 20, metavar="MIB", help="memory for kept states")
    add(
        "--image-tokens",
        type=positive,
        default=IMAGE_TOKENS,
        metavar="N",
        help="a picture's most (default: %(default)s)",
    )


def load_model(arguments: Namespace, folder: Path | None = None) -> Model:
    """The model's notes reach standard error by themselves, as warnings of the `logging` module."""
    return Model.load(
        folder or arguments.bundle,
        arguments.provider,
        arguments.context,
        threads=arguments.threads,
        adapter=arguments.adapter,
        speculate=arguments.speculate,
        state_budget=arguments.state_budget << 20,
        image_tokens=arguments.image_tokens,
    )


def describe_model(model: Model) -> str:
    """Says what runs where."""
    context = f", with a context of {model.context:,} tokens" if model.bundle.manifest.max_context else ""
    return printable(f"{model.name} on {model.place}{context}")


def use_utf8() -> None:
    """Makes pipes and files carry UTF-8, where Windows would pick a code page that lacks most characters."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="replace")
