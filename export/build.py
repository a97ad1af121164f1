"""Builds a bundle from a checkpoint: python -m export.build MODEL."""

import argparse
import os
import shlex
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any, get_args

from export.genai.folder import GenaiFolder
from export.pipeline.assemble import Check, assemble
from export.pipeline.progress import show_progress
from export.pipeline.settings import Settings
from export.pipeline.source import Source
from export.pipeline.weights import fetch, write_weights
from export.pipeline.workspace import Workspace
from runtime.bundle import WEIGHTS, Bundle
from runtime.errors import memory_errors, run_command
from runtime.units import size

Built = Bundle | GenaiFolder


@memory_errors()
def build(model: str | Path, output: str | Path | None = None, *, olive: bool = True, **options: Any) -> Built:
    """Builds `model`, a folder or a hub name, into the folder `output`. `options` are the fields of `Settings`.

    An AWQ build runs as an Olive workflow unless `olive` is false. The stages and their bytes are the same either way.
    """
    settings = Settings.parse(**options)
    source = Source.preview(model, settings)
    checkpoint = source.definition.checkpoint
    name = f"{Path(checkpoint.name).name}-{settings.quant}" + "-genai" * (settings.format == "genai")
    with Workspace.claim(output or name) as workspace:
        source = fetch(source, settings, workspace)
        if olive and settings.quant == "awq":
            from export.pipeline.workflow import run_workflow  # importing Olive takes seconds

            run_workflow(checkpoint.place, workspace.output, settings)
        else:
            assemble(source, settings, workspace, key=write_weights(source, settings, workspace))
    return (Bundle if settings.format == "bundle" else GenaiFolder).open(workspace.output)


def model_bytes(bundle: Built) -> int:
    """The size of the weights and the graphs, which `--max-size` bounds."""
    return sum(file.stat().st_size for file in [bundle.folder / WEIGHTS, *bundle.folder.rglob("*.onnx*")])


def summary(bundle: Built, command: str = "python -m runtime.chat", name: str | None = None) -> str:
    """It ends with the `command` that runs the bundle, by its stored `name` or its folder."""
    folder = bundle.folder.relative_to(Path.cwd()) if bundle.folder.is_relative_to(Path.cwd()) else bundle.folder
    widths = Counter(matrix.bits for matrix in bundle.manifest.matrices.values())
    contents = ", ".join(f"{count} matrices at {bits} bits" for bits, count in sorted(widths.items())) or "float32"
    lines = [f"Built {folder}: {size(model_bytes(bundle))}, {contents}"]
    if "check" in bundle.manifest.build:
        check = Check.model_validate(bundle.manifest.build["check"])
        lines.append(
            f"KL divergence from the float model: {check.scores.kl:.4f}, with the same first choice at "
            f"{check.scores.top1:.0%} of {check.scores.tokens} held-out tokens"
        )
        if check.reply is None:
            reason = "too large for a build to load"
            if isinstance(bundle, GenaiFolder):
                reason += ", or needs a newer ONNX Runtime"
            lines.append(f"That was measured layer by layer, without a sample reply: the model is {reason}")
        else:
            lines += [f"> {check.prompt}", "".join(letter if letter.isprintable() else " " for letter in check.reply)]
    if isinstance(bundle, GenaiFolder):
        return "\n".join([*lines, "", f"Load it with onnxruntime_genai.Model({str(folder)!r})"])
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return "\n".join([*lines, "", f"Chat with it: {command} {quote([name or str(folder)])}"])


def make_parser(default_output: str = "NAME-QUANT[-genai]") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m export.build", description="Builds a bundle from a checkpoint.")
    parser.add_argument("model", metavar="MODEL", help="a checkpoint or a LoRA adapter: its folder, or its hub name")
    parser.add_argument("-o", "--output", metavar="DIR", help=f"the folder to write (default: {default_output})")
    placeholders = {"definition": "FILE", "calibration": "FILE", "calibration_tokens": "N", "max_size": "SIZE"}
    placeholders |= {"name": "NAME", "base": "MODEL"}
    for name, field in Settings.model_fields.items():
        flag = "--" + name.replace("_", "-")
        text = f"{field.description}" + ("" if field.default is None else f" (default: {field.default})")
        if name in placeholders:
            parser.add_argument(flag, metavar=placeholders[name], default=field.default, help=text)
        elif field.annotation in (bool, bool | None):
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=field.default, help=text)
        else:
            choices = get_args(field.annotation)
            parser.add_argument(flag, type=type(field.default), choices=choices, default=field.default, help=text)
    return parser


def main() -> None:
    arguments = make_parser().parse_args()
    show_progress()
    print(summary(build(**vars(arguments))))


if __name__ == "__main__":
    run_command(main)
