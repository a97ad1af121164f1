"""Measures a bundle against its float checkpoint: python -m export.evaluate DIR --reference MODEL."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from export.build import model_bytes
from export.calibration.layerwise import FloatModel
from export.pipeline.progress import progress, show_progress
from export.pipeline.scoring import Scores, compare, logit_rows, streamed_rows
from export.pipeline.settings import WINDOW, Settings, pick_device
from export.pipeline.source import Source
from quantize.corpus import built_in_held_out
from quantize.records import Document
from runtime import Model
from runtime.bundle import Bundle, Record
from runtime.engine.choice import AUTO
from runtime.errors import DeltaportError, Parse, memory_errors, run_command
from runtime.providers.table import PROVIDERS
from runtime.units import size

WINDOWS, LONG = 32, 4096
MOST_WINDOWS, LONGEST, SHORTEST = 2048, 2**17, 64
SPANS = 4


class Evaluation(Record):
    provider: str
    bytes: int
    scores: Scores
    """Over the second half of each window."""
    long_context: dict[str, Scores]
    """For each quarter of one long sequence, by its range of positions."""


@memory_errors()
@torch.no_grad()
def evaluate(
    folder: str | Path,
    reference: str | Path,
    text: str | Path | None = None,
    *,
    windows: int = WINDOWS,
    long: int = LONG,
    provider: str = "cpu",
    definition: str | Path | None = None,
) -> Evaluation:
    """Runs the checkpoint a layer at a time, keeping only its last states, and then the bundle in the runtime."""
    if not 1 <= windows <= MOST_WINDOWS:
        raise DeltaportError(f"--windows must be from 1 to {MOST_WINDOWS:,}, not {windows}")
    if long and not SHORTEST <= long <= LONGEST:
        raise DeltaportError(f"--long must be 0, or from {SHORTEST} to {LONGEST:,}, not {long}")
    settings = Settings.parse(definition=definition)
    bundle, source = Bundle.open(folder), Source.preview(reference, settings)
    _require_same_model(bundle, source)
    documents: str | Path | list[Document] = text or built_in_held_out()
    short = list(source.windows(documents, WINDOW, windows, least=SHORTEST))
    sequences = short + (list(source.windows(documents, long, 1, least=SHORTEST)) if long else [])

    checkpoint = FloatModel(source.with_weights(settings).definition, pick_device("auto"))
    expected = checkpoint.last_states(sequences, "Running the checkpoint")
    model = Model.load(bundle.folder, provider, context=max(map(len, sequences)), speculate=False)

    def score(index: int) -> Tensor:
        tokens = sequences[index]
        first = len(tokens) // 2 if index < len(short) else 0
        found = streamed_rows(model.stream_logits(tokens.tolist()), first)
        return compare(
            logit_rows(checkpoint, expected[index][first:]), found, tokens[first + 1 :], source.chat.vocabulary
        )

    lengths = {f"sequence {index + 1}": len(tokens) for index, tokens in enumerate(sequences)}
    positions = [score(index) for index, _ in enumerate(progress(lengths, "Running the bundle"))]
    spans, start = {}, 0
    for span in positions[-1].chunk(SPANS) if long else ():
        spans[f"{start + 1}-{start + len(span)}"] = Scores.of(span)
        start += len(span)
    scores = Scores.of(torch.cat(positions[: len(short)]))
    return Evaluation(provider=model.provider, bytes=model_bytes(bundle), scores=scores, long_context=spans)


def _require_same_model(bundle: Bundle, source: Source) -> None:
    manifest, definition = bundle.manifest, source.definition
    shape = manifest.tensors["head.embedding_scale"].shape
    if (manifest.vocabulary, *shape) != (source.chat.vocabulary, definition.hidden):
        raise DeltaportError(
            f"{bundle.folder} was built from {manifest.name}, whose vocabulary or width differs from that of "
            f"{definition.checkpoint.name}"
        )


def table(evaluation: Evaluation) -> str:
    rows = {"windows": evaluation.scores} | {f"long, {span}": each for span, each in evaluation.long_context.items()}
    lines = [
        f"{size(evaluation.bytes)} on {evaluation.provider}",
        f"{'':<20}{'tokens':>8}{'KL':>9}{'perplexity':>12}{'of float':>12}{'top-1':>8}",
    ]
    for name, s in rows.items():
        lines.append(
            f"{name:<20}{s.tokens:>8}{s.kl:>9.4f}{s.perplexity:>12.2f}{s.reference_perplexity:>12.2f}{s.top1:>8.1%}"
        )
    return "\n".join(lines)


def main(parse: Parse = argparse.ArgumentParser.parse_args) -> None:
    parser = argparse.ArgumentParser(prog="python -m export.evaluate", description="Measures a bundle's accuracy.")
    parser.add_argument("folder", metavar="DIR", help="the bundle")
    parser.add_argument("--reference", metavar="MODEL", required=True, help="the checkpoint: a folder or a hub name")
    parser.add_argument("--definition", metavar="FILE", help="the Python file that defines a model of your own")
    parser.add_argument("--text", metavar="FILE", help="text, JSON or JSON Lines (default: a short built-in text)")
    parser.add_argument(
        "--windows", metavar="N", type=int, default=WINDOWS, help=f"the most windows (default: {WINDOWS})"
    )
    parser.add_argument(
        "--long", metavar="N", type=int, default=LONG, help=f"tokens in the long sequence, or 0 (default: {LONG})"
    )
    parser.add_argument("--provider", choices=(AUTO, *PROVIDERS), default="cpu", help="(default: cpu)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    options = vars(parse(parser))
    as_json = options.pop("json")
    show_progress()
    evaluation = evaluate(**options)
    print(evaluation.model_dump_json(indent=2) if as_json else table(evaluation))


if __name__ == "__main__":
    run_command(main)
