"""Times deltaport, onnxruntime-genai on WebGPU and llama.cpp on Vulkan, on models' real shapes with random weights.

    python -m benchmarks.gpu CONFIG [CONFIG ...] --work DIR --llama-bench PROGRAM

It makes the models that DIR lacks, all at once, and then times one contestant after another. Each reads 512 tokens and
decodes 64 more. Figures stay in DIR, so the table also has those of earlier runs, until they are timed again.
The peers' models need the packages transformers, onnxruntime-genai and gguf.

By default deltaport runs on WebGPU, with this interpreter. To choose, give --deltaport once for each row:

    --deltaport LABEL [provider=webgpu|dml] [python=COMMAND] [builder=COMMAND] [shapes=TEXT,...]

`python` runs the bundle, `builder` builds it, and `shapes` keeps the configs whose names hold one of the texts.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, Self

from benchmarks.peers import BASELINES, PROMPT, REPLY, best_speed, output_of, time_deltaport, time_genai, time_llama_cpp

GENAI, LLAMA_CPP = "genai", "llama.cpp"
GENAI_SETTINGS = (["validationMode=disabled"], ["validationMode=disabled", "maxNumPendingDispatches=64"])
FAILURES = (subprocess.SubprocessError, OSError, ValueError)
QUERY_MEMORY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]

Timing = tuple[float, float, Any]
"""Tokens a second for prefill and for decoding, and all that the engine reported."""


@dataclass(frozen=True)
class Shape:
    config: Path
    layers: int | None
    work: Path

    @property
    def name(self) -> str:
        stem = self.config.parent.name if self.config.name == "config.json" else self.config.stem
        return f"{stem}-{self.layers}-layers" if self.layers else stem

    @property
    def folder(self) -> Path:
        return self.work / self.name

    @property
    def flags(self) -> list[str]:
        return [f"--layers={self.layers}"] if self.layers else []

    @property
    def cost(self) -> int:
        """Roughly its weights, which building takes time in proportion to."""
        config = json.loads(self.config.read_bytes())
        text = config.get("text_config", config)
        layers = self.layers or text["num_hidden_layers"]
        return text["hidden_size"] * (text["vocab_size"] + 16 * text["hidden_size"] * layers)


@dataclass(frozen=True)
class Contestant:
    label: str
    model: str
    """Its file or folder, in a shape's folder. Contestants with the same one share it."""
    recipe: Callable[[Shape, Path, Path], list[object]]
    """From a shape, its checkpoint and a target, the command that makes the model."""
    time: Callable[[Path], Timing]
    shapes: tuple[str, ...] = ("",)

    def runs(self, shape: Shape) -> bool:
        return any(text in shape.name for text in self.shapes)


@dataclass
class Result:
    shape: str
    contestant: str
    prefill: float | None = None
    decode: float | None = None
    gpu_mib: int | None = None
    model_bytes: int | None = None
    seconds: float | None = None
    error: str | None = None
    reported: Any = field(default=None, repr=False)


# The contestants


def deltaport(label: str, settings: list[str], timeout: float) -> Contestant:
    given = {"provider": "webgpu", "python": "", "builder": "", "shapes": ""}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or name not in given:
            raise SystemExit(f"--deltaport {label}: {setting!r} must start with one of {'=, '.join(given)}=")
        given[name] = value
    python, builder = (shlex.split(given[name]) or [sys.executable] for name in ("python", "builder"))

    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [*builder, "-m", "export.build", checkpoint, "-o", target, "--quant", "rtn", "--no-check"]

    def time(bundle: Path) -> Timing:
        found = time_deltaport(python, bundle, "--provider", given["provider"], "--depths", PROMPT, timeout=timeout)
        return *speeds(found), found

    model = f"bundle-{zlib.crc32(given['builder'].encode()):08x}" if given["builder"] else "bundle"
    return Contestant(label, model, recipe, time, tuple(given["shapes"].split(",")))


def genai(python: list[str], timeout: float) -> Contestant:
    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [*python, BASELINES / "genai_model.py", checkpoint, target]

    def time(folder: Path) -> Timing:
        """A process keeps the first settings that the provider gets, so each has its own."""
        found = {
            " ".join(each): time_genai(python, folder, "--webgpu", *each, timeout=timeout) for each in GENAI_SETTINGS
        }
        prefill, decode = zip(*map(speeds, found.values()), strict=True)
        return max(prefill), max(decode), found

    return Contestant(GENAI, "genai", recipe, time)


def llama_cpp(program: str, timeout: float) -> Contestant:
    def recipe(shape: Shape, checkpoint: Path, target: Path) -> list[object]:
        return [sys.executable, BASELINES / "llama_cpp_model.py", shape.config, target, *shape.flags]

    def time(file: Path) -> Timing:
        """Each setting runs twice, as the first run compiles shaders. Naming the device rules out the CPU."""
        run = partial(
            time_llama_cpp, program, file, "-dev", "Vulkan0", "-fa", "on,on,off,off", "-r", 3, timeout=timeout
        )
        tests = run("-p", PROMPT, "-n", 0) + run("-p", 0, "-n", REPLY, "-d", PROMPT)
        return best_speed(tests, PROMPT, 0, 0), best_speed(tests, 0, REPLY, PROMPT), tests

    return Contestant(LLAMA_CPP, "q4_0.gguf", recipe, time)


def speeds(found: dict[str, Any]) -> tuple[float, float]:
    return found["prefill_tokens_per_second"], found["decode_tokens_per_second"][str(PROMPT)]


# Making the models


def prepare(shapes: list[Shape], contestants: list[Contestant], scratch: Path | None) -> bool:
    """Makes every missing model at once, and says whether all were made."""
    missing = {
        shape: {
            each.model: each for each in contestants if each.runs(shape) and not (shape.folder / each.model).exists()
        }
        for shape in shapes
    }
    # Only bundles keep many cores busy. PyTorch crawls when its threads outnumber the cores, so they are shared out.
    total = sum(shape.cost for shape, models in missing.items() for model in models if model.startswith("bundle"))

    def prepare_shape(shape: Shape) -> bool:
        threads = max(1, round((os.cpu_count() or 1) * shape.cost / max(total, shape.cost)))
        shape.folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(1 + len(contestants)) as pool:
            checkpoint, written = Path(folder).resolve() / shape.name, None
            if any(each.label != LLAMA_CPP for each in missing[shape].values()):
                command = [
                    sys.executable,
                    Path(__file__).with_name("shapes.py"),
                    shape.config,
                    checkpoint,
                    *shape.flags,
                ]
                written = pool.submit(run_logged, command, shape.folder / "checkpoint.log", threads=1)

            def make(contestant: Contestant) -> bool:
                if contestant.label != LLAMA_CPP and not written.result():
                    return False
                return make_model(shape, contestant, checkpoint, threads)

            return all(list(pool.map(make, missing[shape].values())))

    with ThreadPoolExecutor(len(shapes)) as pool:
        return all(list(pool.map(prepare_shape, shapes)))


def make_model(shape: Shape, contestant: Contestant, checkpoint: Path, threads: int) -> bool:
    """A model gets its name only when it is whole."""
    with TemporaryDirectory(prefix="partial-", dir=shape.folder) as folder:
        target = Path(folder) / contestant.model
        made = run_logged(
            contestant.recipe(shape, checkpoint, target), shape.folder / f"{contestant.model}.log", threads
        )
        if made:
            target.rename(shape.folder / contestant.model)
    return made


def run_logged(command: list[object], log: Path, threads: int) -> bool:
    began, environment = perf_counter(), os.environ | {"OMP_NUM_THREADS": str(threads)}
    with log.open("w") as file:
        try:
            failed = subprocess.call(list(map(str, command)), stdout=file, stderr=file, env=environment)
        except OSError as error:
            print(error, file=file)
            failed = True
    note(f"{log.parent.name}: {'could not make' if failed else 'made'} {log.stem} in {perf_counter() - began:.0f} s")
    if failed:
        note(log.read_text(errors="replace")[-1500:])
    return not failed


# Timing


class GpuMemory:
    """The most that NVIDIA's first GPU held within a `with` block, beyond what it held before. None on other GPUs."""

    peak_mib: int | None = None

    def __enter__(self) -> Self:
        try:
            self.before = int(output_of(*QUERY_MEMORY, timeout=20))
        except FAILURES:
            self.poller = None
        else:
            self.poller = subprocess.Popen([*QUERY_MEMORY, "--loop-ms=200"], stdout=subprocess.PIPE, text=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.poller:
            self.poller.terminate()
            samples = [int(word) for word in self.poller.communicate()[0].split() if word.isdigit()]
            self.peak_mib = max(samples) - self.before if samples else None


def measure(shape: Shape, contestant: Contestant) -> Result:
    result, model, began = Result(shape.name, contestant.label), shape.folder / contestant.model, perf_counter()
    if not model.exists():
        result.error = "its model could not be made"
        return result
    result.model_bytes = model_bytes(model)
    try:
        with GpuMemory() as memory:
            result.prefill, result.decode, result.reported = contestant.time(model)
        result.gpu_mib = memory.peak_mib
    except FAILURES as error:
        result.error = str(error)
    result.seconds = round(perf_counter() - began, 1)
    return result


def model_bytes(model: Path) -> int:
    """Weights and graphs, without a tokenizer."""
    files = [model] if model.is_file() else model.rglob("*")
    return sum(file.stat().st_size for file in files if file.suffix in {".gguf", ".onnx", ".data", ".bin"})


# Reporting


def table(results: dict[tuple[str, str], Result], shapes: list[Shape]) -> str:
    heads = ["shape", "engine", "prefill tok/s", "decode tok/s", "peak GPU MiB", "size MB"]
    heads += [f"{figure} / {peer}" for peer in (GENAI, LLAMA_CPP) for figure in ("prefill", "decode")]
    rows = [row(result, results) for shape in shapes for result in results.values() if result.shape == shape.name]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heads, ["---"] * len(heads), *rows])


def row(result: Result, results: dict[tuple[str, str], Result]) -> list[str]:
    def cell(figure: float | None, decimals: int = 0) -> str:
        return "-" if figure is None else f"{figure:,.{decimals}f}"

    cells = [result.shape, result.contestant]
    cells += ["failed"] * 2 if result.error else [cell(result.prefill), cell(result.decode, 1)]
    cells += [cell(result.gpu_mib), cell(result.model_bytes and result.model_bytes / 1e6)]
    for name in (GENAI, LLAMA_CPP):
        peer = results.get((result.shape, name))
        if peer is None or peer.error or result.error:
            cells += ["-"] * 2
        else:
            cells += [cell(result.prefill / peer.prefill, 2), cell(result.decode / peer.decode, 2)]
    return cells


def note(text: object) -> None:
    print(f"{text}\n", end="", file=sys.stderr, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("configs", metavar="CONFIG", type=Path, nargs="+", help="a dense Qwen3.5 model's config.json")
    add("--work", metavar="DIR", type=Path, required=True, help="for models, their logs, figures.json and table.md")
    add("--output", metavar="DIR", type=Path, help="gets a copy of figures.json and table.md after each timing")
    add("--scratch", metavar="DIR", type=Path, help="holds the checkpoints until the models are made: 2 bytes a weight")
    add("--layers", metavar="N", type=int, help="keep only the first N layers")
    add("--deltaport", metavar=("LABEL", "SETTING"), nargs="+", action="append", help="see above")
    add("--genai-python", metavar="COMMAND", type=shlex.split, default=[sys.executable], help="one that has genai")
    add("--llama-bench", metavar="PROGRAM", default="llama-bench", help="built with Vulkan")
    add("--only", metavar="LABEL", nargs="+", help=f"some of {GENAI}, {LLAMA_CPP} and deltaport's labels")
    add("--prepare-only", action="store_true", help="make the models, and time nothing")
    add("--timeout", metavar="SECONDS", type=float, default=600, help="for each timed process (default: 600)")
    options = parser.parse_args()
    if absent := [str(config) for config in options.configs if not config.is_file()]:
        parser.error(f"no such file: {', '.join(absent)}")
    return options


def choose_contestants(options: argparse.Namespace) -> list[Contestant]:
    entered = [deltaport(label, settings, options.timeout) for label, *settings in options.deltaport or [["deltaport"]]]
    entered += [genai(options.genai_python, options.timeout), llama_cpp(options.llama_bench, options.timeout)]
    by_label = {contestant.label: contestant for contestant in entered}
    if len(by_label) < len(entered):
        raise SystemExit("two contestants have the same label")
    if unknown := set(options.only or []) - set(by_label):
        raise SystemExit(f"--only: {', '.join(sorted(unknown))} is not among {', '.join(by_label)}")
    return [by_label[label] for label in options.only or by_label]


def main() -> None:
    options = parse_options()
    contestants = choose_contestants(options)
    shapes = [Shape(config.resolve(), options.layers, options.work.resolve()) for config in options.configs]
    prepared = prepare(shapes, contestants, options.scratch)
    if options.prepare_only:
        sys.exit(not prepared)

    figures, report, failed = options.work / "figures.json", options.work / "table.md", False
    earlier = [Result(**record) for record in json.loads(figures.read_bytes())] if figures.exists() else []
    results = {(result.shape, result.contestant): result for result in earlier}
    for shape, contestant in ((shape, each) for shape in shapes for each in contestants if each.runs(shape)):
        results[shape.name, contestant.label] = result = measure(shape, contestant)
        failed |= result.error is not None
        note(result)
        figures.write_text(json.dumps([asdict(each) for each in results.values()], indent=1))
        report.write_text(table(results, shapes) + "\n")
        if options.output and options.output.resolve() != options.work.resolve():
            options.output.mkdir(parents=True, exist_ok=True)
            shutil.copy(figures, options.output)
            shutil.copy(report, options.output)
    print(table(results, shapes))
    sys.exit(failed)


if __name__ == "__main__":
    main()
