"""Rotary positions, and attention over a cache."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from export.ops.library import custom_op


def rotation(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines (tokens, pairs), from a position for each token or for each of its pairs.

    Whole turns are dropped first: a GPU's sine is exact only near zero.
    """
    turns = (positions.float()[:, None] if positions.ndim == 1 else positions) * (
        frequencies.to(positions.device) / math.tau
    )
    angles = (turns - turns.floor()) * math.tau
    return angles.cos(), angles.sin()


@custom_op
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates channel i of each head against channel i + pairs. x is (tokens, heads, size), with size >= 2 * pairs."""
    (_, pairs), size = cos.shape, x.shape[2]
    partners = torch.arange(size, dtype=torch.int32, device=x.device)
    partners = torch.cat([partners[pairs : 2 * pairs], partners[:pairs], partners[2 * pairs :]])
    cos = F.pad(torch.cat([cos, cos], 1), (0, size - 2 * pairs), value=1.0)
    sin = F.pad(torch.cat([-sin, sin], 1), (0, size - 2 * pairs))
    return x * cos[:, None] + x.index_select(2, partners) * sin[:, None]


def write_rows(cache: Tensor, places: Tensor, rows: Tensor) -> Tensor:
    """The cache (1, heads, context, size), with `rows` (tokens, heads, size) at `places`."""
    rows = rows.to(cache.dtype).transpose(0, 1)[None]
    return cache.scatter(2, places.view(1, 1, -1, 1).expand(rows.shape), rows)


@custom_op
def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Writes k and v into the caches at the rows `places`, and attends over them. Returns the output and both caches.

    q is (tokens, heads, size), k and v are (tokens, kv_heads, size), and caches are (1, kv_heads, context, size).
    Written out, because DirectML's GroupQueryAttention is wrong for several tokens over a cache that is not empty.
    """
    keys, values = write_rows(keys, places, k), write_rows(values, places, v)
    rows = places if len(q) == 1 else places.repeat(q.shape[1] // k.shape[1])
    return masked_attention(q, keys, values, slots > rows[:, None]), keys, values


@custom_op
def attend_all(q: Tensor, keys: Tensor, values: Tensor, absent: Tensor) -> Tensor:
    """Each token attends to every row of the caches that is not `absent`."""
    return masked_attention(q, keys, values, absent)


def masked_attention(q: Tensor, keys: Tensor, values: Tensor, unseen: Tensor) -> Tensor:
    """`unseen` has a row for each token, repeated for each query head of a group."""
    tokens, heads, size = q.shape
    q = q.to(keys.dtype).transpose(0, 1).reshape(1, keys.shape[1], -1, size)
    hidden, visible = torch.tensor([-torch.inf, 0], dtype=keys.dtype, device="cpu")
    weights = (q @ keys.mT + torch.where(unseen, hidden, visible)).softmax(-1)
    return (weights @ values).view(heads, tokens, size).transpose(0, 1)
