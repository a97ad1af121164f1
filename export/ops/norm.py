"""Root-mean-square normalization."""

from torch import Tensor

from export.ops.library import custom_op


@custom_op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes the last axis, and multiplies by a weight of shape (size,) or (heads, size).

    Always in float32, because DirectML's float16 kernel is wrong on large activations.
    """
    x = x.float()
    return x / ((x * x).mean(-1, keepdim=True) + eps).sqrt() * weight
