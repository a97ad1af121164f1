"""Attention on WebGPU: its own kernel for a few tokens, and written out for a prompt.

Its kernel for prompts carries each tile's probabilities into the next tile's logits on some Vulkan drivers. It also
sums in float16, and makes NVIDIA's driver reserve 300 MB.
"""

import torch
from torch import Tensor

from export.graphs import kernels
from export.graphs.lengths import TOKENS
from export.graphs.tracer import Tracer
from export.ops.attention import write_rows
from runtime.bundle.ports import VERIFY_WIDTH, Signal

BLOCK = 128
"""Queries whose logits exist at once."""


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
