"""Times a bundle and its peers in turns, each run in a new process, and prints the best of each figure.

    python benchmarks/peers.py DIR [--python OTHER] [--genai DIR] [--gguf FILE --llama-bench PROGRAM]

Every contestant reads 512 random tokens, and decodes 64 after 1 token and after 512.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from functools import partial
from statistics import median
from time import perf_counter

PROMPT, REPLY, CONTEXT = 512, 64, 2048
COLUMNS = {"prefill tok/s": max, "decode tok/s": max, "decode after 512": max, "load s": min, "peak MiB": min}


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True).stdout


def deltaport(python: str, options: argparse.Namespace) -> list[float]:
    settings = [f"--provider={options.provider}", f"--threads={options.threads}", f"--context={CONTEXT}"]
    found = json.loads(
        output_of(python, "-m", "runtime.bench", options.bundle, "--json", *settings, "--depths", 1, PROMPT)
    )
    decode = found["decode_tokens_per_second"].values()
    return [found["prefill_tokens_per_second"], *decode, found["load_seconds"], found["peak_memory_mib"]]


def genai(options: argparse.Namespace) -> list[float]:
    return json.loads(output_of(sys.executable, __file__, options.genai, "--as-genai", f"--threads={options.threads}"))


def time_genai(folder: str, threads: int) -> list[float]:
    """With a short `max_length`, as its default allocates gigabytes, and greedy, which is its fastest."""
    from runtime.bench import peak_memory  # noqa: I001 - importing the runtime first turns telemetry off

    import numpy as np
    import onnxruntime_genai as og

    began, config = perf_counter(), og.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def run(prompt: int, reply: int) -> tuple[float, float]:
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=prompt + reply + 2, min_length=prompt + reply + 2, do_sample=False)
        generator, start = og.Generator(model, parameters), perf_counter()
        generator.append_tokens(np.random.default_rng(0).integers(3, 8000, prompt).tolist())
        generator.generate_next_token()
        first = perf_counter()
        for _ in range(reply):
            generator.generate_next_token()
        return prompt / (first - start), reply / (perf_counter() - first)

    run(1, 0)
    load = perf_counter() - began
    short, long = ([run(prompt, REPLY) for _ in range(4)][1:] for prompt in (1, PROMPT))
    speeds = [median(each[column] for each in runs) for runs, column in ((long, 0), (short, 1), (long, 1))]
    return [*speeds, load, peak_memory() / 2**20]


def llama_cpp(options: argparse.Namespace) -> list[float]:
    def speed(prompt: int, reply: int, depth: int) -> float:
        shape = ["-p", prompt, "-n", reply, "-d", depth, "-t", options.threads, "-r", 3]
        return median(
            json.loads(output_of(options.llama_bench, "-m", options.gguf, "-o", "json", *shape))[0]["samples_ts"]
        )

    return [speed(PROMPT, 0, 0), speed(0, REPLY, 0), speed(0, REPLY, PROMPT)]


def baseline(options: argparse.Namespace) -> list[float]:
    printed = dict(re.findall(r"(prefill|decode) ([\d.]+) tok/s", output_of(*shlex.split(options.baseline))))
    return [float(printed["prefill"]), float(printed["decode"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", metavar="DIR")
    parser.add_argument("--provider", default="cpu", choices=("cpu", "dml"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", action="append", help="the interpreters to run deltaport with (default: this one)")
    parser.add_argument("--genai", metavar="DIR", help="the same model from onnxruntime-genai's builder")
    parser.add_argument("--gguf", metavar="FILE", help="the same model for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PROGRAM", help="built for this processor")
    parser.add_argument("--baseline", metavar="COMMAND", help='one that prints "prefill N tok/s" and "decode N tok/s"')
    parser.add_argument("--as-genai", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_genai:
        print(json.dumps(time_genai(options.bundle, options.threads)))
        return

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
