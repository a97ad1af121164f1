"""Measures the time and the peak memory of builds, each in a process of its own. It runs on Linux.

    python benchmarks/build_cost.py MODEL [--build="OPTIONS" ...] [--genai]
    python benchmarks/build_cost.py CONFIG.json --layers 4 8 [--build="OPTIONS" ...] [--chat]

With `--layers`, MODEL is a config file, and each depth gets a checkpoint of random weights from shapes.py. Two or more
depths also give the time of the whole model, by a straight line. Files go in the temporary folder (TMPDIR).
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

GENAI = "-p int4 -e cpu --extra_options hf_token=false exclude_mtp=true prune_lm_head=true"


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak: int


def run(*arguments: object) -> Cost:
    """Runs Python. A child's peak starts at its parent's, which is why this script imports no large library."""
    with TemporaryFile("w+") as log:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-2000:]}\nexit code {child.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def model_megabytes(folder: Path) -> float:
    """Weights and graphs."""
    return sum(file.stat().st_size for file in folder.iterdir() if {".bin", ".onnx"} & set(file.suffixes)) / 1e6


def report(name: str, task: str, cost: Cost, output: Path) -> None:
    megabytes = model_megabytes(output)
    figures = f"{cost.seconds:.1f} | {cost.cpu_seconds:.1f} | {cost.peak / 2**30:.2f} | {megabytes:.1f}"
    print(f"| {name} | {task} | {figures} |", flush=True)


def measure(name: str, checkpoint: str | Path, arguments: argparse.Namespace) -> dict[str, Cost]:
    costs = {}
    with TemporaryDirectory() as scratch:
        output = Path(scratch) / "model"
        for options in arguments.build or ["--quant awq", "--quant rtn"]:
            costs[options] = run("-m", "export.build", checkpoint, "-o", output, *options.split())
            report(name, options, costs[options], output)
            if arguments.chat:
                chat = "--provider cpu --context 256 --max-tokens 8 --prompt Hello"
                report(name, "load and reply", run("-m", "runtime.chat", output, *chat.split()), output)
            shutil.rmtree(output)
        if arguments.genai:
            places = (
                "-i" if Path(checkpoint).exists() else "-m",
                checkpoint,
                "-o",
                output,
                "-c",
                Path(scratch) / "cache",
            )
            report(
                name, "genai's builder", run("-m", "onnxruntime_genai.models.builder", *places, *GENAI.split()), output
            )
    return costs


def measure_depths(config_file: Path, arguments: argparse.Namespace) -> None:
    seconds = defaultdict(list)
    for layers in arguments.layers:
        with TemporaryDirectory() as scratch:
            checkpoint = Path(scratch) / config_file.stem
            run(Path(__file__).with_name("shapes.py"), config_file, checkpoint, "--layers", layers)
            for options, cost in measure(f"{config_file.stem}, {layers} layers", checkpoint, arguments).items():
                seconds[options].append(cost.seconds)
    config = json.loads(config_file.read_bytes())
    depth = config.get("text_config", config)["num_hidden_layers"]
    for options, times in seconds.items() if len(set(arguments.layers)) > 1 else ():
        slope, intercept = statistics.linear_regression(arguments.layers, times)
        print(f"{options}: {slope:.1f} s a layer, so about {(intercept + slope * depth) / 60:.0f} min for all {depth}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", help="a folder, a hub name, or with --layers a config file")
    parser.add_argument("--layers", metavar="N", type=int, nargs="+")
    parser.add_argument("--build", metavar="OPTIONS", action="append", help="options of one build (default: awq, rtn)")
    parser.add_argument("--genai", action="store_true", help="also run onnxruntime-genai's builder")
    parser.add_argument("--chat", action="store_true", help="also load each bundle on the CPU and make 8 tokens")
    arguments = parser.parse_args()
    print("| model | task | seconds | CPU seconds | peak GiB | MB |\n|---|---|---|---|---|---|")
    if arguments.layers:
        measure_depths(Path(arguments.model), arguments)
    else:
        measure(Path(arguments.model).name, arguments.model, arguments)


if __name__ == "__main__":
    main()
