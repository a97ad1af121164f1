"""Checks a bundle's graphs against the PyTorch layers with the same stored weights, one part at a time."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from export.calibration.layerwise import StoredModel
from export.pipeline.excerpt import TABLE_ROWS, Excerpt, Stage
from export.pipeline.layout import Layout
from export.pipeline.progress import progress
from export.step import Step
from quantize.trials import token_errors
from runtime.bundle import Bundle
from runtime.engine.tower import Tower
from runtime.errors import DeltaportError
from runtime.providers.cpu import Cpu
from runtime.providers.device import Wishes
from runtime.providers.errors import DeviceError, device_errors

CALLS = ((3, 2), (20, 20), (1, 1), (9, 6), (1, 1))
"""The tokens that each call reads, and keeps. They reach each form of graph, with padding and rejected guesses."""
TOLERANCE = 5e-3
"""Of the worst token's relative error. Float32 stays under 1e-4, and a layer's own use of float16 under this."""
TEXTS = 3
"""A near tie, as between two experts, can fall either way in one text. A fault shows in all."""


def check_graphs(stored: StoredModel, floats: Layout, programs: Sequence[str]) -> None:
    """Of the parts that differ only in their weights, the first stands for all. `floats` has no formats."""
    excerpts = [Excerpt(stored.definition, part) for part in stored.definition.text_parts]
    firsts: dict[bytes, Excerpt] = {}
    for excerpt in excerpts:
        firsts.setdefault(excerpt.outline(floats), excerpt)
    for part in progress({excerpt.part: 1 for excerpt in firsts.values()}, "Checking the graphs"):
        _check_part(stored, part, programs)


def check_tower(bundle: Bundle) -> None:
    """Its graphs are alike in all programs, but for the type of their products."""
    if not (error := Tower(Cpu(bundle, Wishes()), bundle.manifest.programs["cpu"]).error()) <= TOLERANCE:
        raise DeltaportError(f"the vision tower's graphs differ from PyTorch, by {error:.1%}")


def _check_part(stored: StoredModel, part: str, programs: Sequence[str]) -> None:
    @cache
    def text(seed: int) -> tuple[Tensor, Tensor]:
        """The embeddings of random tokens, and what PyTorch makes of them in one call."""
        length, generator = sum(kept for _, kept in CALLS), torch.Generator().manual_seed(seed)
        x = stored.embed(torch.randint(stored.bundle.manifest.vocabulary, (length,), generator=generator))
        y = Stage(part, stored.load(part))(x, Step.start(length))
        return x, y.float() @ stored.table(slice(TABLE_ROWS)).T

    def error(program: str, x: Tensor, expected: Tensor) -> float:
        try:
            with device_errors():
                found = Excerpt(stored.definition, part).logits(stored.bundle, program, x, CALLS)
        except DeviceError as failure:
            raise DeltaportError(f"the graphs {program!r} cannot run {part}: {failure}") from None
        return token_errors(found, expected).max().item()

    for program in programs:
        if not any((worst := error(program, *text(seed))) <= TOLERANCE for seed in range(TEXTS)):
            raise DeltaportError(
                f"the graphs {program!r} differ from PyTorch in {part}, by {worst:.1%}. A layer must give the same "
                "outputs however a text is cut into calls, so it cannot use a call's length or its later tokens, "
                "and its states must follow `count`"
            )
