"""Builds and times a few layers of each family at a real model's widths, and prints the table of docs/models.md.

    python benchmarks/families.py [--llama-cpp FOLDER] [--only TEXT] [--quant awq]

FOLDER is llama.cpp's source, with llama-bench and llama-quantize in build/bin. Its figures stand in brackets,
and for MiniMax those of transformers.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from build_cost import model_megabytes, run

PROMPT, REPLY, REPEATS = 256, 32, 3


def printed(*command: object) -> object:
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def ours(bundle: Path, options: argparse.Namespace) -> tuple[dict, list[float]]:
    settings = {"threads": options.threads, "prompt": PROMPT, "depths": 1, "tokens": REPLY, "repeats": REPEATS}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    found = printed(options.python, "-m", "runtime.bench", bundle, "--json", "--provider=cpu", *flags)
    return found, [model_megabytes(bundle), found["prefill_tokens_per_second"], found["decode_tokens_per_second"]["1"]]


def llama_cpp(model: Path, options: argparse.Namespace) -> list[float]:
    shape = ["-p", PROMPT, "-n", REPLY, "-t", options.threads, "-r", REPEATS]
    tests = printed(options.llama_cpp / "build/bin/llama-bench", "-m", model, "-o", "json", *shape)
    return [model.stat().st_size / 1e6, *(sorted(test["samples_ts"])[REPEATS // 2] for test in tests)]


def row(title: str, folder: Path, peer: list[float] | None, options: argparse.Namespace) -> str:
    bundle = folder / "bundle"
    build = run("-m", "export.build", folder / "checkpoint", "-o", bundle, "--quant", options.quant, "--no-check")
    found, figures = ours(bundle, options)
    cells = [f"{figure:,.0f}" for figure in figures]
    if options.llama_cpp and not peer:
        peer = llama_cpp(folder / "model.gguf", options)
    if peer:
        cells = [f"{cell} ({figure:,.0f})" for cell, figure in zip(cells, peer, strict=True)]
    costs = f"{build.seconds:.0f} | {build.peak / 2**30:.1f}"
    return (
        f"| {title} | {costs} | {' | '.join(cells)} | {found['load_seconds']:.1f} | {found['peak_memory_mib']:,.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", metavar="FOLDER", type=Path)
    parser.add_argument("--only", metavar="TEXT", default="", help="a part of a row's title")
    parser.add_argument("--quant", default="rtn", choices=("rtn", "awq"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--python", default=sys.executable, help="the interpreter that runs the bundles")
    options = parser.parse_args()
    print("| widths of | build s | build GiB | MB | prefill tok/s | decode tok/s | load s | run MiB |")
    print("|---" * 8 + "|")
    with TemporaryDirectory() as scratch:
        # Another process writes the checkpoints, because a child's peak memory starts at its parent's.
        command = [sys.executable, Path(__file__).with_name("family_shapes.py"), scratch, f"--only={options.only}"]
        command += [f"--threads={options.threads}"]
        command += [f"--llama-cpp={options.llama_cpp}"] if options.llama_cpp else []
        quiet = os.environ | {"TQDM_DISABLE": "1"}
        with subprocess.Popen(command, env=quiet, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
            for title, folder, peer in map(json.loads, writer.stdout):
                print(row(title, Path(folder), peer, options), flush=True)
                shutil.rmtree(folder)
                print(file=writer.stdin, flush=True)
    sys.exit(writer.returncode)


if __name__ == "__main__":
    main()
