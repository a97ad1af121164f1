"""Routed experts for a GPU, whose recordings cannot branch: it gathers the weights of the chosen ones."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs.matrices import packed_product
from export.graphs.tracer import Tracer
from export.layers import Experts
from runtime.bundle.ports import EXPERT_SLAB


def gathered(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Joins the chosen experts, or all if those are fewer, into one wide MLP. Shares of 0 mute the wrong ones."""
    tokens, active = chosen.shape
    if tokens * active >= experts.count:
        ids = torch.arange(experts.count, dtype=torch.int32)
        shares = torch.zeros(tokens, experts.count).scatter(1, chosen, shares)
    else:
        ids = chosen.int().flatten()
        shares = shares if tokens == 1 else (torch.eye(tokens)[..., None] * shares[:, None]).flatten(1)
    slab = max(1, EXPERT_SLAB * experts.count // experts.up.weight.numel())
    total = None
    for some, their_shares in zip(ids.split(slab), shares.split(slab, 1), strict=True):
        if total is not None or not some.is_meta:  # a false dependency, or DirectML would hold every copy at once
            some = torch.where(torch.tensor(True), some, (x if total is None else total)[:1, :1].int().flatten())
        inner = experts.activation(_up(t, experts, x, some).view(tokens, len(some), -1))
        output = _down(t, experts, inner * their_shares[..., None].to(inner.dtype), some).float()
        total = output if total is None else total + output
    assert total is not None
    return total


def _up(t: Tracer, experts: Experts, x: Tensor, ids: Tensor) -> Tensor:
    def take(stack: Tensor) -> Tensor:
        return stack.view(experts.count, -1).index_select(0, ids).view(-1, *stack.shape[1:])

    packed = t.packed(experts.up.weight)
    return packed_product(t, x, packed.map(take)) if packed else F.linear(x, take(experts.up.weight))


def _down(t: Tracer, experts: Experts, inner: Tensor, ids: Tensor) -> Tensor:
    """Puts the experts' matrices side by side, so that one product of `inner` (tokens, ids, size) sums over them."""
    hidden = experts.up.in_features
    rows = (torch.arange(hidden, dtype=torch.int32)[:, None] + ids * hidden).flatten()

    def join(taken: Tensor) -> Tensor:
        return taken.view(hidden, -1, *taken.shape[2:])

    if not (packed := t.packed(experts.down.weight)):
        return F.linear(inner.flatten(1), join(experts.down.weight.index_select(0, rows)))
    packed = packed.map(lambda stack: stack.index_select(0, rows))
    if packed.zeros is not None and packed.scales.shape[1] % 2:  # a byte holds the zero points of two blocks
        blocks = torch.arange(packed.scales.shape[1] + 1, dtype=torch.int32) % packed.scales.shape[1]
        packed = replace(packed, codes=packed.codes.index_select(1, blocks), scales=F.pad(packed.scales, (0, 1)))
    inner = F.pad(inner, (0, packed.scales.shape[1] * packed.layout.block - inner.shape[2]))
    return packed_product(t, inner.flatten(1), packed.map(join))
