"""Attention on WebGPU: its own kernel for a few tokens, and written out for a prompt and deep in a context.

Its kernel for prompts carries each tile's probabilities into the next tile's logits on some Vulkan drivers. It also
sums in float16, and makes NVIDIA's driver reserve 300 MB.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs import kernels
from export.graphs.lengths import CONTEXT, TOKENS
from export.graphs.tracer import Spec, Tracer
from export.ops.attention import write_rows
from runtime.bundle.ports import DEEP_RUNS, VERIFY_WIDTH, Signal

BLOCK = 128
"""Queries whose logits exist at once."""
LEAST_GROUP = 4
"""With fewer query heads to a cache, reading it for each costs no more than reading all its rows once."""
TILE = 16
"""The fastest product takes multiples of so many channels."""


def attend(
    t: Tracer, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A prompt reads only the rows `seen`, so it costs by the context in use and not by the size of the caches."""
    if len(q) <= VERIFY_WIDTH:
        return kernels.attend(t, q, k, v, keys, values, places, slots)
    keys, values = write_rows(keys, places, k), write_rows(values, places, v)
    seen = t.input("seen", (TOKENS,), torch.int32, Signal(kind="seen"))
    seen_keys, seen_values = keys.index_select(2, seen).float().mT, values.index_select(2, seen).float()

    queries = q.float().unflatten(1, (k.shape[1], -1)).transpose(0, 2)  # (group, kv_heads, tokens, size)
    outputs = []
    for block, rows in zip(queries.split(BLOCK, 2), places[:, None].split(BLOCK), strict=True):
        future = torch.where(seen > rows, -torch.inf, 0.0)
        outputs.append((block @ seen_keys + future).softmax(-1) @ seen_values)
    return torch.cat(outputs, 2).to(keys.dtype).transpose(0, 2).flatten(1, 2), keys, values


def attend_deep(
    t: Tracer, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One token, whose query heads share a pass over the caches. The kernel makes a pass for each."""
    _, kv_heads, size = k.shape
    if q.shape[1] < LEAST_GROUP * kv_heads:
        return kernels.attend(t, q, k, v, keys, values, places, slots)
    keys, values = write_rows(keys, places, k), write_rows(values, places, v)
    logits = (keys @ q.to(keys.dtype).view(1, kv_heads, -1, size).mT).mT
    weights = (logits.float() + torch.where(slots > places, -torch.inf, 0.0)).softmax(-1)

    # Each run of rows is a product of its own. That fills the GPU, and keeps sums short and weights large for float16.
    weights = _in_runs(t, (weights * DEEP_RUNS).to(values.dtype), 3).transpose(2, 3)
    return (weights @ _in_runs(t, values, 2)).mean([2]).view(q.shape), keys, values


def attend_all(t: Tracer, q: Tensor, keys: Tensor, values: Tensor, absent: Tensor) -> Tensor:
    """The mask joins the keys as further channels, which spares a pass over all the logits."""
    _, heads, _, size = keys.shape
    extra = TILE - size % TILE
    hidden = torch.full((1, heads, extra, 1), -(2**15) / extra, dtype=keys.dtype)
    q = F.pad(q.to(keys.dtype), (0, extra), value=1.0).transpose(0, 1)[None]
    logits = q @ torch.cat([keys.mT, absent.to(keys.dtype) * hidden], 2)
    return (logits.softmax(-1) @ values).squeeze(0).transpose(0, 1)


def _in_runs(t: Tracer, x: Tensor, axis: int) -> Tensor:
    before, after = (*x.shape[:axis], DEEP_RUNS), x.shape[axis + 1 :]
    return t.emit("Reshape", x, [*before, -1, *after], like=Spec((*before, CONTEXT - 1, *after), x.dtype))
