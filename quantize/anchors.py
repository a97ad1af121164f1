"""Anchors for the output table: each of its rows is stored as its difference from one of a few thousand.

A likely token has its own row for an anchor, and so in effect twice the bits. The others share the centres of
clusters, which hold up to half of a table's energy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.formats import Format, QuantizedMatrix
from quantize.products import linear
from quantize.rounding import round_to_nearest, sample_rows

FORMAT = Format(4, 32, zeros=True)
MOST_ANCHORS, LEAST_ROWS = 7168, 4096
CENTRES, CLUSTERED_ROWS, ROUNDS = 512, 8192, 4


def anchor_count(rows: int) -> int:
    """A small table has none."""
    return min(MOST_ANCHORS, rows // 3) if rows >= LEAST_ROWS else 0


def likelihoods(rows: int, text: Tensor) -> Tensor:
    """How often each token can be expected, from a text's tokens, which may be none, and from Zipf's law.

    A tokenizer numbers its tokens roughly by their frequency. One occurrence in a short text says less than that.
    """
    law = 1 / (torch.arange(rows) + 50)
    repeats = (torch.bincount(text.flatten(), minlength=rows) - 1).clamp(min=0)
    return F.normalize(law / law.sum() + repeats / max(text.numel(), 1), p=1, dim=0)


@dataclass(frozen=True)
class Anchors:
    matrix: QuantizedMatrix
    """The centres, and then the likely tokens' rows."""
    own: Tensor
    """For each token, the place of its own anchor, or 0."""
    remaining: float
    """Roughly what they leave of the squared rounding error, weighted by each token's likelihood."""

    @classmethod
    def choose(cls, read: Callable[[slice | Tensor], Tensor], likely: Tensor) -> Self:
        """`read` gives rows of the table, and `likely` has a likelihood for each."""
        tokens = likely.argsort(descending=True, stable=True)[: anchor_count(len(likely)) - CENTRES]
        own = torch.zeros(len(likely), dtype=torch.long).index_put_((tokens,), CENTRES + torch.arange(len(tokens)))
        others = torch.where(own == 0)[0]
        sample = read(others[sample_rows(len(others), min(CLUSTERED_ROWS, len(others)))])
        centres = _cluster(sample)
        left = (sample - centres[_nearest(sample, centres)]).square().sum() / sample.square().sum().clamp(min=1e-30)
        matrix = round_to_nearest(torch.cat([centres, read(tokens)]), FORMAT)
        return cls(matrix, own, float(left) * float(likely[others].sum()))

    def subtract(self, slab: Tensor, rows: slice) -> Tensor:
        """Takes their anchors off the table's `rows`, which `slab` holds, and returns the anchors' places."""
        own = self.own[rows].to(slab.device)
        places = torch.where(own > 0, own, _nearest(slab, self.matrix.dequantize(slice(CENTRES))))
        slab -= self.matrix.dequantize(places)
        return places.int()


def _cluster(rows: Tensor) -> Tensor:
    """Lloyd's k-means. The first centre stays at zero, so that no row is further from its anchor than from that."""
    centres = rows[torch.linspace(0, len(rows) - 1, CENTRES).long()]
    for _ in range(ROUNDS):
        members = F.one_hot(_nearest(rows, centres), CENTRES).T.float()  # a GPU adds up an index in no fixed order
        centres = members @ rows / members.sum(1, keepdim=True).clamp(min=1)
        centres[0] = 0
    return centres


def _nearest(rows: Tensor, centres: Tensor) -> Tensor:
    return linear(rows, centres, -centres.square().sum(1) / 2).argmax(1)
