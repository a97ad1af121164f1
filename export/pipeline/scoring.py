"""How far a model's predictions lie from those of the float checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import torch
from torch import Tensor

from export.calibration.layerwise import FloatModel
from runtime.bundle import Record

LOGITS_AT_ONCE = 2**26
"""The reference's logits are made for as many positions as give this many, which is 256 MiB."""


class Scores(Record):
    kl: float
    """The mean KL divergence of the model from the reference, in nats per token."""
    perplexity: float
    reference_perplexity: float
    top1: float
    """The share of positions at which both rank the same token first."""
    tokens: int

    @classmethod
    def of(cls, positions: Tensor) -> Self:
        """Averages rows of `compare`."""
        kl, loss, reference_loss, top1 = positions.double().mean(0)
        return cls(
            kl=kl.item(),
            perplexity=loss.exp().item(),
            reference_perplexity=reference_loss.exp().item(),
            top1=top1.item(),
            tokens=len(positions),
        )


def logit_rows(model: FloatModel, states: Tensor) -> Iterator[Tensor]:
    """The logits for `states` (tokens, hidden), one position at a time."""
    for block in states.split(max(1, LOGITS_AT_ONCE // model.definition.table_rows)):
        yield from model.logits(block).cpu()


def streamed_rows(blocks: Iterable[np.ndarray], first: int) -> Iterator[Tensor]:
    """The rows of the runtime's blocks of logits, from position `first` on."""
    for block in blocks:
        yield from map(torch.tensor, block[first:])
        first = max(0, first - len(block))


def compare(reference: Iterable[Tensor], logits: Iterable[Tensor], following: Tensor, vocabulary: int) -> Tensor:
    """Compares two models' logits at the positions before the tokens `following`.

    Returns (positions, 4): the KL divergence, each model's loss with the reference's second, and top-1 agreement.
    """
    positions = []
    for token, expected, found in zip(following, reference, logits, strict=False):  # the last logits have no token
        expected, found = expected[:vocabulary].log_softmax(0), found[:vocabulary].log_softmax(0)
        kl = (expected.exp() * (expected - found)).sum()
        positions.append(torch.stack([kl, -found[token], -expected[token], expected.argmax() == found.argmax()]))
    return torch.stack(positions)
