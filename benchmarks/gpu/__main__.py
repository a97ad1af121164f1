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
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.gpu.contestants import GENAI, LLAMA_CPP, Contestant, Shape, deltaport, genai, llama_cpp
from benchmarks.gpu.models import prepare
from benchmarks.gpu.report import Result, note, table
from benchmarks.gpu.timing import measure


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
