"""The `deltaport` command. It finds models by name, and leaves the rest to the `python -m` commands."""

import gc
import sys
from argparse import REMAINDER, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import deltaport
from deltaport import builder, store
from deltaport.finder import default_name, locate, obtain
from runtime.bundle.folder import read_manifest
from runtime.errors import DeltaportError, run_command
from runtime.units import size

EXAMPLES = """examples:
  deltaport run Qwen/Qwen3.5-0.8B                  download, build once, and chat
  deltaport run Qwen3.5-0.8B --image error.png --prompt "What went wrong?"
  deltaport serve                                  all stored models, with a chat page
  deltaport build ./my-lora --name helper          merge a fine-tune, and store it
  deltaport push helper me/helper-deltaport        share it

`deltaport COMMAND --help` shows a command's options."""
ANY_MODEL = "a stored name, a hub name, or the folder of a checkpoint or a bundle"
A_BUNDLE = "a stored name, or a bundle's folder"


@dataclass(frozen=True)
class Call:
    command: str
    words: list[str]

    def parse(self, parser: ArgumentParser) -> Namespace:
        parser.prog = f"deltaport {self.command}"
        return parser.parse_args(self.words)

    def with_bundle(self, find: Callable[[str], Path], meaning: str, parser: ArgumentParser) -> Namespace:
        """Parses for a command whose one positional argument is a bundle's folder."""
        [place] = (action for action in parser._actions if not action.option_strings)
        place.metavar, place.help = "MODEL", meaning
        if given := getattr(arguments := self.parse(parser), place.dest):
            setattr(arguments, place.dest, find(given))
        return arguments


def _run(call: Call) -> None:
    """Chat with a model. The first time, download and build it."""
    gc.disable()  # or it would walk through the modules again and again as they are imported
    chat = import_module("runtime.chat")
    gc.freeze()
    gc.enable()
    chat.main(partial(call.with_bundle, obtain, ANY_MODEL))


def _serve(call: Call) -> None:
    """Serve a model, or all stored ones, to a chat page and to OpenAI's and Anthropic's clients."""
    import_module("runtime.serve").main(partial(call.with_bundle, obtain, ANY_MODEL), store.bundles)


def _build(call: Call) -> None:
    """Build a checkpoint or a LoRA adapter, with options."""
    parser = builder.exporter("build").make_parser("the store, or NAME-QUANT-genai in that format")
    options = vars(call.parse(parser))
    model, output = options.pop("model"), options.pop("output")
    if output or options["format"] != "bundle":
        print(builder.build(model, output, **options))
        return
    with store.locked(name := options["name"] or default_name(model)):
        print(builder.build(model, store.folder(name), name, **options))


def _list(call: Call) -> None:
    """Show the stored models."""
    call.parse(ArgumentParser(description=_list.__doc__))
    rows = [("NAME", "SIZE", "KL", "READS")]
    for name, folder in store.bundles().items():
        stored = size(sum(file.stat().st_size for file in folder.iterdir()))
        try:
            manifest = read_manifest(folder)
        except DeltaportError:
            rows.append((name, stored, "-", "nothing: it is damaged, or needs a newer deltaport"))
            continue
        match manifest.build:
            case {"check": {"scores": {"kl": float(kl)}}}:
                measured = f"{kl:.4f}"
            case _:
                measured = "-"
        rows.append((name, stored, measured, "text, pictures" if manifest.vision else "text"))
    width = max(len(row[0]) for row in rows)
    print("\n".join(f"{name:<{width}}  {stored:>9}  {kl:>6}  {reads}" for name, stored, kl, reads in rows))


def _remove(call: Call) -> None:
    """Delete a stored model."""
    parser = ArgumentParser(description=_remove.__doc__)
    parser.add_argument("name", metavar="NAME", help="as `deltaport list` shows it")
    print(f"Removed {store.remove(call.parse(parser).name)}")


def _push(call: Call) -> None:
    """Upload a bundle to the Hugging Face hub, with a model card."""
    add = (parser := ArgumentParser(description=_push.__doc__)).add_argument
    add("name", metavar="NAME", help=A_BUNDLE)
    add("repository", metavar="REPOSITORY", help="such as me/Qwen3.5-4B-deltaport. It is public unless --private")
    add("--private", action="store_true", help="for your account alone")
    add("--license", metavar="ID", help="of the weights, such as apache-2.0 (default: the checkpoint's)")
    add("--base-model", metavar="NAME", help="on the hub (default: what it was built from)")
    arguments = call.parse(parser)
    origin = {key: value for key in ("license", "base_model") if (value := getattr(arguments, key))}
    push = import_module("deltaport.sharing").push
    print(f"Uploaded to {push(locate(arguments.name), arguments.repository, arguments.private, origin)}")


def _evaluate(call: Call) -> None:
    """Measure a bundle's accuracy against its checkpoint."""
    builder.exporter("evaluate").main(partial(call.with_bundle, locate, A_BUNDLE))


def _bench(call: Call) -> None:
    """Time a bundle."""
    import_module("runtime.bench").main(partial(call.with_bundle, locate, A_BUNDLE))


def _doctor(call: Call) -> None:
    """Check this machine, and a bundle on it."""
    import_module("runtime.doctor.__main__").main(partial(call.with_bundle, locate, A_BUNDLE))


COMMANDS = {
    command.__name__.lstrip("_"): command
    for command in (_run, _serve, _list, _remove, _build, _push, _evaluate, _bench, _doctor)
}


def main() -> None:
    listing = "\n".join(f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
    parser = ArgumentParser(
        prog="deltaport",
        description=f"Chats with open models on your own GPU or CPU.\n\ncommands:\n{listing}",
        epilog=EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"deltaport {deltaport.__version__}")
    parser.add_argument("command", metavar="COMMAND", choices=COMMANDS, help="one of the above")
    parser.add_argument("words", metavar="...", nargs=REMAINDER, help="its arguments")
    arguments = parser.parse_args(sys.argv[1:] or ["--help"])
    run_command(partial(COMMANDS[arguments.command], Call(arguments.command, arguments.words)))
