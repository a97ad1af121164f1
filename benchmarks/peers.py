"""Times a bundle and its peers in turns, each run in a new process, and prints the best of each figure.

    python benchmarks/peers.py DIR [--python OTHER] [--genai DIR] [--gguf FILE --llama-bench PROGRAM]

Every contestant reads 512 random tokens, and decodes 64 after 1 token and after 512.
"""

import argparse
import contextlib
import json
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile
from typing import Any

import psutil

PROMPT, REPLY, CONTEXT = 512, 64, 2048
BASELINES = Path(__file__).with_name("baselines")
COLUMNS = {"prefill tok/s": max, "decode tok/s": max, "decode after 512": max, "load s": min, "peak MiB": min}


def output_of(*command: object, timeout: float | None = None) -> str:
    """Reads from a file, as a pipe would stay open for as long as any server that the command starts, like Wine's."""
    words = list(map(str, command))
    with TemporaryFile() as output, subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output) as process:
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            raise
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, shlex.join(words))
        output.seek(0)
        return output.read().decode(errors="replace")


def last_record(*command: object, timeout: float | None = None) -> dict[str, Any]:
    """The last line of JSON that a command prints. Drivers may print lines of their own."""
    lines = [line for line in output_of(*command, timeout=timeout).splitlines() if line.startswith("{")]
    if not lines:
        raise ValueError("the command printed no JSON")
    return json.loads(lines[-1])


def time_deltaport(python: Sequence[str], bundle: Path, *flags: object, timeout: float | None = None) -> dict[str, Any]:
    return last_record(*python, "-m", "runtime.bench", bundle, "--json", "--context", CONTEXT, *flags, timeout=timeout)


def time_genai(python: Sequence[str], folder: Path, *flags: object, timeout: float | None = None) -> dict[str, Any]:
    """Its figures have the same names as those of `time_deltaport`."""
    lengths = ["--prompt", PROMPT, "--tokens", REPLY]
    return last_record(*python, BASELINES / "genai_timing.py", folder, *lengths, *flags, timeout=timeout)


def time_llama_cpp(program: str, model: Path, *flags: object, timeout: float | None = None) -> list[dict[str, Any]]:
    """One record for each combination of the flags' values."""
    return json.loads(output_of(program, "-m", model, "-o", "json", *flags, timeout=timeout))


def best_speed(tests: list[dict[str, Any]], prompt: int, reply: int, depth: int) -> float:
    """Among llama-bench's tests of these lengths, the highest median."""
    matching = [test for test in tests if (test["n_prompt"], test["n_gen"], test["n_depth"]) == (prompt, reply, depth)]
    return max(median(test["samples_ts"]) for test in matching)


def columns(found: dict[str, Any]) -> list[float]:
    decode = found["decode_tokens_per_second"].values()
    return [found["prefill_tokens_per_second"], *decode, found["load_seconds"], found["peak_memory_mib"]]


def deltaport(python: str, options: argparse.Namespace) -> list[float]:
    settings = [f"--provider={options.provider}", f"--threads={options.threads}", "--depths", 1, PROMPT]
    return columns(time_deltaport([python], options.bundle, *settings))


def genai(options: argparse.Namespace) -> list[float]:
    return columns(time_genai([sys.executable], options.genai, f"--threads={options.threads}", "--depths", 1, PROMPT))


def llama_cpp(options: argparse.Namespace) -> list[float]:
    def speed(prompt: int, reply: int, depth: int) -> float:
        flags = ["-p", prompt, "-n", reply, "-d", depth, "-t", options.threads, "-r", 3]
        return best_speed(time_llama_cpp(options.llama_bench, options.gguf, *flags), prompt, reply, depth)

    return [speed(PROMPT, 0, 0), speed(0, REPLY, 0), speed(0, REPLY, PROMPT)]


def baseline(options: argparse.Namespace) -> list[float]:
    printed = dict(re.findall(r"(prefill|decode) ([\d.]+) tok/s", output_of(*shlex.split(options.baseline))))
    return [float(printed["prefill"]), float(printed["decode"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", metavar="DIR")
    parser.add_argument("--provider", default="cpu", choices=("cpu", "dml", "webgpu"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", action="append", help="the interpreters to run deltaport with (default: this one)")
    parser.add_argument("--genai", metavar="DIR", help="the same model from onnxruntime-genai's builder")
    parser.add_argument("--gguf", metavar="FILE", help="the same model for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PROGRAM", help="built for this processor")
    parser.add_argument("--baseline", metavar="COMMAND", help='one that prints "prefill N tok/s" and "decode N tok/s"')
    options = parser.parse_args()

    contestants = {f"deltaport ({python})": partial(deltaport, python) for python in options.python or [sys.executable]}
    peers = {
        "genai": (genai, options.genai),
        "llama.cpp": (llama_cpp, options.gguf),
        "baseline": (baseline, options.baseline),
    }
    contestants |= {name: run for name, (run, wanted) in peers.items() if wanted}
    rounds = [{name: run(options) for name, run in contestants.items()} for _ in range(options.rounds)]
    print("| | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for name in contestants:
        figures = zip(*(results[name] for results in rounds), strict=True)
        cells = [f"{best(values):,.4g}" for best, values in zip(COLUMNS.values(), figures, strict=False)]
        print(f"| {name} | " + " | ".join(cells + ["-"] * (len(COLUMNS) - len(cells))) + " |")


if __name__ == "__main__":
    main()
