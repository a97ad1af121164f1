"""Routed experts for the CPU in one kernel, `QMoE`, which loads twice as fast as branches and takes less memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs.experts.branched import branched
from export.graphs.tracer import Packed, Tracer
from export.layers import Experts


def fused(t: Tracer, experts: Experts, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Experts whose activation or formats the kernel does not take are branched to."""
    up, down = t.packed(experts.up.weight), t.packed(experts.down.weight)
    if not (up and down and _fits(experts, up, down)):
        return branched(t, experts, x, chosen, shares)
    up_codes, up_scales, up_zeros = _by_expert(t, up, experts.count)
    down_codes, down_scales, down_zeros = _by_expert(t, down, experts.count)
    weights = ((chosen[..., None] == torch.arange(experts.count)).float() * shares[..., None]).sum([1])
    return t.emit(
        "com.microsoft::QMoE",
        *(x, weights, up_codes, up_scales, None, down_codes, down_scales, None),
        *(None, None, None, up_zeros, down_zeros, None, weights),
        like=x,
        k=chosen.shape[1],
        block_size=up.layout.block,
        activation_type="swiglu",
        swiglu_fusion=1,
        accuracy_level=4 * t.target.int8_activations,
    )


def _fits(experts: Experts, up: Packed, down: Packed) -> bool:
    widths = experts.up.in_features, experts.down.in_features
    whole_blocks = math.gcd(*widths) % up.layout.block == 0
    swiglu = experts.activation.gated and experts.activation.function is F.silu
    return swiglu and whole_blocks and up.layout == down.layout and up.layout.bits == 4


def _by_expert(t: Tracer, matrix: Packed, count: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each as (experts, rows, the rest). Only the zero points are copied, which the kernel would keep mapped."""

    def in_file(stack: Tensor) -> Tensor:
        name, shape = t.name(stack), (count, len(stack) // count, math.prod(stack.shape[1:]))
        t.builder.external[view := f"{name}@experts"] = t.tensors[name].model_copy(update={"shape": shape})
        return t.input(view, shape, stack.dtype)

    zeros = None if matrix.zeros is None else matrix.zeros.unflatten(0, (count, -1))
    return in_file(matrix.codes), in_file(matrix.scales), zeros
