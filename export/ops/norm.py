"""Root-mean-square normalization."""

import torch.nn.functional as F
from torch import Tensor

from export.ops.library import custom_op


@custom_op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes the last axis, and multiplies by a weight of shape (size,) or (heads, size).

    Always in float32, because DirectML's float16 kernel is wrong on large activations.
    """
    x = x.float()
    return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * weight


@custom_op
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes each head of x (tokens, heads, size), and multiplies by the SiLU of `gate` (tokens, heads * size)."""
    return rms_norm(x, weight, eps).to(gate.dtype).flatten(1) * F.silu(gate)
