"""The table of results."""

import sys
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu.contestants import GENAI, LLAMA_CPP, Shape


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
