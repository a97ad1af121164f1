"""Measures KL divergence against size, for deltaport's builds and for those of llama.cpp and onnxruntime-genai.

    python -m benchmarks.accuracy MODEL --text FILE [FILE ...] [--build="OPTIONS" ...] [--genai [ALGORITHM ...]]
    python -m benchmarks.accuracy MODEL --text FILE [FILE ...] --llama-cpp FOLDER --gguf TYPE [TYPE ...] --work DIR
    python -m benchmarks.accuracy --results FILE --plot FILE.svg

Each text is scored on windows of 512 tokens, second halves only. `--results` keeps the rows as JSON Lines, where a
new measurement replaces an old one.
"""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch

from benchmarks.llama_files import LlamaCpp, run_quietly
from export.build import model_bytes
from export.calibration.layerwise import FloatModel
from export.evaluate import WINDOWS
from export.pipeline.scoring import Scores, compare, logit_rows, streamed_rows
from export.pipeline.settings import WINDOW
from export.pipeline.source import Source
from runtime import Model

GENAI_ALGORITHMS = ["default", "k_quant", "k_quant_last"]
STYLES = {
    "deltaport --max-size": "C0o-",
    "deltaport --thorough": "C5P",
    "deltaport awq": "C1D",
    "deltaport rtn": "C2s",
    "genai": "C3^",
    "llama.cpp": "C4v",
}


@dataclass(frozen=True)
class Row:
    model: str
    text: str
    tool: str
    options: str
    megabytes: float
    kl: float
    top1: float | None = None


class Deltaport:
    def __init__(self, checkpoint: Path, folder: Path, options: str) -> None:
        run("export.build", checkpoint, "-o", folder, "--no-check", *options.split())
        self.model = Model.load(folder, "cpu", context=WINDOW, speculate=False)
        self.nbytes = model_bytes(self.model.bundle)

    def logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        return self.model.stream_logits(tokens)


class Genai:
    def __init__(self, checkpoint: Path, folder: Path, algorithm: str) -> None:
        import onnxruntime_genai as genai

        extras = ["hf_token=false", "exclude_mtp=true"] + [f"algo_config={algorithm}"] * (algorithm != "default")
        places = "-i", checkpoint, "-o", folder, "-c", folder / "cache"
        run("onnxruntime_genai.models.builder", *places, "-p", "int4", "-e", "cpu", "--extra_options", *extras)
        model = genai.Model(str(folder))
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=WINDOW + 1)
        self.model, self.start = model, partial(genai.Generator, model, parameters)
        # Its rotary tables grow with the longest context, and say nothing about its quantization.
        tensors = onnx.load(folder / "model.onnx").graph.initializer
        tables = sum(
            len(tensor.raw_data) for tensor in tensors if "cos_cache" in tensor.name or "sin_cache" in tensor.name
        )
        self.nbytes = sum(file.stat().st_size for file in folder.glob("*.onnx*")) - tables

    def logits(self, tokens: list[int]) -> Iterator[np.ndarray]:
        generator = self.start()
        generator.append_tokens(tokens)
        yield generator.get_output("logits")[0]


def run(module: str, *arguments: object) -> None:
    run_quietly(sys.executable, "-m", module, *arguments)


@torch.no_grad()
def measure(model: str, texts: list[Path], builds: list[str], algorithms: list[str], count: int) -> Iterator[Row]:
    source, first = Source.open(model), WINDOW // 2
    checkpoint, reference = source.definition.checkpoint, FloatModel(source.definition, torch.device("cpu"))
    windows = {text: list(source.windows(text, WINDOW, count)) for text in texts}
    states = {text: reference.last_states(windows[text], text.name) for text in texts}
    for tool, options in [(Deltaport, each) for each in builds] + [(Genai, each) for each in algorithms]:
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            built = tool(checkpoint.folder, Path(scratch) / "model", options)
            for text in texts:
                positions = [
                    compare(
                        logit_rows(reference, last[first:]),
                        streamed_rows(built.logits(tokens.tolist()), first),
                        tokens[first + 1 :],
                        source.chat.vocabulary,
                    )
                    for tokens, last in zip(windows[text], states[text], strict=True)
                ]
                scores = Scores.of(torch.cat(positions))
                figures = round(built.nbytes / 1e6, 2), round(scores.kl, 4), round(scores.top1, 3)
                yield Row(checkpoint.name, text.stem, tool.__name__.lower(), options, *figures)


def measure_llama_cpp(peer: LlamaCpp, texts: list[Path], kinds: list[str], count: int) -> Iterator[Row]:
    for kind, text in product(kinds, texts):
        kl, top1 = peer.scores(kind, text, count)
        figures = round(peer.file(kind).stat().st_size / 1e6, 2), round(kl, 4), round(top1, 3)
        yield Row(peer.source.definition.checkpoint.name, text.stem, "llama.cpp", kind, *figures)


def read_rows(results: Path) -> list[Row]:
    return [Row(**json.loads(line)) for line in results.read_text().splitlines()] if results.exists() else []


def keep(row: Row, results: Path) -> None:
    rows = {(each.model, each.text, each.tool, each.options): each for each in [*read_rows(results), row]}
    results.write_text("".join(json.dumps(asdict(each)) + "\n" for each in rows.values()))


def plot(rows: list[Row], file: Path) -> None:
    """One panel for each model, on the first text that it was scored on."""
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    texts = {row.model: row.text for row in reversed(rows)}
    figure, panels = plt.subplots(1, len(texts), figsize=(5 * len(texts), 3.8), squeeze=False, layout="constrained")
    for panel, (model, text) in zip(panels[0], reversed(texts.items()), strict=True):
        series: dict[str, list[Row]] = {}
        for row in sorted(rows, key=lambda row: row.megabytes):
            if (row.model, row.text) == (model, text):
                kind = next((kind for kind in ("rtn", "--thorough", "--max-size") if kind in row.options), "awq")
                series.setdefault(f"deltaport {kind}" if row.tool == "deltaport" else row.tool, []).append(row)
        for label, points in sorted(series.items()):
            panel.plot([row.megabytes for row in points], [row.kl for row in points], STYLES[label], label=label)
        panel.set(title=f"{model} on {text}", xlabel="MB", ylabel="KL divergence", ylim=0)
        panel.grid(alpha=0.3)
    lines = {line.get_label(): line for panel in panels[0] for line in panel.lines}
    figure.legend(handles=lines.values(), loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(file, metadata={"Date": None, "Creator": None} if file.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a folder or a hub name")
    parser.add_argument("--text", metavar="FILE", type=Path, nargs="+", default=[])
    parser.add_argument("--build", metavar="OPTIONS", action="append", default=[], help="options of one build")
    parser.add_argument("--genai", metavar="ALGORITHM", nargs="*", help=f"default: {' '.join(GENAI_ALGORITHMS)}")
    parser.add_argument("--llama-cpp", metavar="FOLDER", type=Path, help="its source, with programs in build/bin")
    parser.add_argument("--gguf", metavar="TYPE", nargs="+", default=[], help="such as Q4_K_M, or Q4_1+Q4_1 with table")
    parser.add_argument("--work", metavar="DIR", type=Path, help="keeps llama.cpp's files for this model")
    parser.add_argument("--windows", metavar="N", type=int, default=WINDOWS)
    parser.add_argument("--results", metavar="FILE", type=Path)
    parser.add_argument("--plot", metavar="FILE", type=Path, help="draw all of --results")
    arguments = parser.parse_args()
    if (arguments.model and not arguments.text) or (arguments.plot and not arguments.results):
        parser.error("MODEL needs --text, and --plot needs --results")
    if arguments.gguf and not (arguments.llama_cpp and arguments.work):
        parser.error("--gguf needs --llama-cpp and --work")
    if arguments.model:
        algorithms = [] if arguments.genai is None else arguments.genai or GENAI_ALGORITHMS
        print("| model | text | tool | options | MB | KL | top-1 |\n|---|---|---|---|---|---|---|")
        rows: Iterable[Row] = ()
        if arguments.build or algorithms:
            rows = measure(arguments.model, arguments.text, arguments.build, algorithms, arguments.windows)
        if arguments.gguf:
            arguments.work.mkdir(parents=True, exist_ok=True)
            peer = LlamaCpp(arguments.llama_cpp, Source.open(arguments.model), arguments.work, torch.get_num_threads())
            rows = chain(rows, measure_llama_cpp(peer, arguments.text, arguments.gguf, arguments.windows))
        for row in rows:
            print("|", " | ".join(map(str, asdict(row).values())), "|", flush=True)
            if arguments.results:
                keep(row, arguments.results)
    if arguments.plot:
        plot(read_rows(arguments.results), arguments.plot)


if __name__ == "__main__":
    main()
