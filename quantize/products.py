"""Matrix products through oneDNN. PyTorch's default for float32 is MKL, which is half as fast on AMD processors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALLEST = 2**22
"""Below this many multiplications, the conversions cost more than they save."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for `x` (tokens, columns) and `weight` (rows, columns)."""
    plain = x.is_cpu and x.ndim == 2 and not (x.is_mkldnn or x.requires_grad)
    if plain and len(x) * weight.numel() >= SMALLEST and torch.backends.mkldnn.is_available():
        return F.linear(x.contiguous().to_mkldnn(), weight.contiguous(), bias).to_dense()
    return F.linear(x, weight, bias)


class FastLinears(TorchFunctionMode):
    """In this context every linear layer uses `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return linear(*args) if func is F.linear and not kwargs else func(*args, **kwargs or {})
