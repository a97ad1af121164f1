"""Recurrences whose state is the last few rows of their input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.ops.library import custom_op


def last_rows(joined: Tensor, size: int, count: Tensor | None) -> Tensor:
    """The next window of `size` rows, from the old window joined with new rows of which `count` are real."""
    if count is None:
        return joined[-size:]
    return joined.index_select(0, count + torch.arange(size, dtype=torch.int32, device=joined.device))


def delay(x: Tensor, window: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
    """Gives each token the row of the token `len(window)` places before it."""
    joined = torch.cat([window, x])
    return joined[: -len(window)], last_rows(joined, len(window), count)


@custom_op
def short_conv(
    x: Tensor, window: Tensor, count: Tensor | None, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Causal and depthwise: x (tokens, channels), window (taps - 1, channels), weight (channels, 1, taps, 1)."""
    joined = torch.cat([window, x])
    return convolve(joined, weight, bias), last_rows(joined, len(window), count)


def convolve(rows: Tensor, weight: Tensor, bias: Tensor | None, runs: int = 1) -> Tensor:
    """Each of some equal `runs` of rows, without padding.

    It is two-dimensional because only then does ONNX Runtime's CPU provider use its fast depthwise kernel.
    """
    channels = rows.shape[1]
    y = F.conv2d(rows.reshape(runs, -1, 1, channels).permute(0, 3, 1, 2), weight, bias, groups=channels)
    return y.permute(0, 2, 3, 1).reshape(-1, channels)
