"""What lets a GPU go from one token to the next without the host: sampling, and the embedding."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs.tracer import Packed
from runtime.bundle.ports import BANNED
from runtime.bundle.weights import byte_codes


def sieved(logits: Tensor, banned: Tensor) -> Tensor:
    """logits (1, vocabulary), lowered where `banned` has a bit set. Each of its numbers is a byte, high bit first."""
    penalties = (torch.arange(256)[:, None] >> torch.arange(7, -1, -1) & 1) * BANNED
    return logits + F.embedding(banned, penalties.to(logits.dtype)).view(1, -1)[:, : logits.shape[1]]


def draw(candidates: Tensor, plan: Mapping[str, Tensor]) -> Tensor:
    """The token (1, 1) that the runtime's sampler will most likely pick. It is only a guess, which the host checks."""
    logits, ids = candidates.chunk(2, 1)
    present = (ids.mT == plan["present"]).float().amax([1])
    logits, order = (logits - present * plan["presence_penalty"]).topk(ids.shape[1])
    ranks = torch.arange(ids.shape[1], dtype=torch.float32)
    chances = torch.where(ranks < plan["top_k"], logits / plan["temperature"], -1e30).softmax(1)
    chances = torch.where(chances.cumsum(1) - chances <= plan["top_p"], chances, 0.0)
    totals = torch.where(chances >= plan["min_p"] * chances[:, :1], chances, 0.0).cumsum(1)
    rank = (totals < plan["draws"][:, :1] * totals[:, -1:]).float().sum([1], keepdim=True).int()
    return ids.gather(1, order).gather(1, rank)


def advanced(plan: Mapping[str, Tensor], token: Tensor, candidates: Tensor) -> Tensor:
    """The plan after a run that has taken `token`."""
    changed = {
        "token": torch.full((1, 1), -1.0),
        "digits": plan["digits"] + torch.tensor([0.0, 1, 0, 1]),
        "draws": torch.cat(plan["draws"].split([1, plan["draws"].shape[1] - 1], 1)[::-1], 1),
        "present": torch.cat([token, plan["present"][:, :-1]], 1),
        "log": torch.cat([candidates, plan["log"][:, : -candidates.shape[1]]], 1),
    }
    return torch.cat([changed.get(name, field) for name, field in plan.items()], 1)


def table_rows(table: Tensor | Packed, tokens: Tensor) -> Tensor:
    """Rows of the embedding in float32, with any padding columns. They equal the host's to the last bit."""
    if isinstance(table, Tensor):
        return table.index_select(0, tokens)
    rows, codes = table.map(lambda part: part.index_select(0, tokens)), torch.from_numpy(byte_codes(table.layout.bits))
    values = F.embedding(rows.codes.int(), codes).flatten(2)
    if rows.zeros is None:
        values = values - 2 ** (table.layout.bits - 1)
    else:
        values = values - F.embedding(rows.zeros.int(), codes).flatten(1)[:, : values.shape[1], None]
    return (values * rows.scales.float()[..., None]).flatten(1)
