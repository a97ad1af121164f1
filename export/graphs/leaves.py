"""The operators that mix tokens, for a call whose rows are a chain and then leaves: other tokens for its places.

A row's depth is its place. It follows the chain's rows before that place, and no row follows a leaf.
"""

from functools import partial

import torch
from torch import Tensor

from export import ops
from export.ops.attention import masked_attention, write_rows
from export.ops.scan import scan_chunks
from export.ops.window import convolve
from export.step import Recurrence


class OnlyChains(Exception):
    """The model has a recurrence that cannot read leaves."""


def recurrence(update: Recurrence, depths: Tensor) -> Recurrence:
    """The same recurrence, whose `count` must lie within the chain."""
    if not isinstance(update, partial) or update.func not in _RECURRENCES:
        raise OnlyChains
    return partial(_RECURRENCES[update.func], depths, **update.keywords)


def attend(
    depths: Tensor, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    keys, values = write_rows(keys, places, k), write_rows(values, places, v)
    own, end = (x.repeat(q.shape[1] // k.shape[1])[:, None] for x in (places, places - _rows(depths) + depths))
    return masked_attention(q, keys, values, _unseen(slots, own, end)), keys, values


def _scan(depths: Tensor, *arguments: Tensor, delta: bool) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, state, count = arguments
    if g.shape[2] > 1:
        raise OnlyChains
    unseen = _unseen(_rows(depths), _rows(depths)[:, None], depths[:, None])
    return scan_chunks(q, k, v, g, beta, state=state, count=count, delta=delta, size=len(q), unseen=unseen)


def _short_conv(
    depths: Tensor, x: Tensor, window: Tensor, count: Tensor | None, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    joined, past = torch.cat([window, x]), len(window)
    taps = torch.cat([depths[:, None] + _rows(window), _rows(x)[:, None] + past], 1)
    output = convolve(joined.index_select(0, taps.flatten()), weight, bias, runs=len(x))
    return output, ops.last_rows(joined, past, count)


def _unseen(rows: Tensor, own: Tensor, end: Tensor) -> Tensor:
    """All from `end` on, but for a token's `own`."""
    return torch.where(rows == own, -1, rows) >= end


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), dtype=torch.int32, device=x.device)


_RECURRENCES: dict[object, Recurrence] = {ops.scan: _scan, ops.short_conv: _short_conv}
