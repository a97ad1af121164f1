"""AWQ: scale up the columns that read loud channels, and hide the inverse scale in the weights that make them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from quantize.formats import Format
from quantize.groups import Fold, ScaleGroup
from quantize.moments import Moments
from quantize.rounding import round_to_nearest

EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
LARGEST_SCALE = 16.0
"""Bounds a scale and its inverse, so that a dead channel cannot push weights or activations out of float16."""


def search_scales(samples: Sequence[tuple[Tensor, Format]], moments: Moments, channels: Tensor | None = None) -> Tensor:
    """Finds the scale of each channel that leaves the least output error after rounding.

    `samples` holds some rows (rows, columns) of each matrix that reads the input, with its format. `channels` is as in
    `ScaleGroup`. The candidates are powers of the ratio of a channel's activations to its weights, and 1 is among them.
    """
    if channels is None:
        channels = torch.arange(len(moments.second), device=moments.second.device)
    variances = moments.second.diagonal() + moments.damping
    activations = _log_size(variances, channels)
    weights = _log_size(torch.cat([rows for rows, _ in samples]).square().mean(0), channels)

    def error(scales: Tensor) -> float:
        by_column = scales[channels]
        errors = [round_to_nearest(rows * by_column, form).dequantize() / by_column - rows for rows, form in samples]
        return (torch.cat(errors).square().sum(0) @ variances).item()

    candidates = ((exponent * (activations - weights)).exp() for exponent in EXPONENTS)
    return min((scales.clamp(1 / LARGEST_SCALE, LARGEST_SCALE) for scales in candidates), key=error)


def fold_scales(folds: Iterable[Fold], scales: Tensor) -> None:
    """Divides the activation that `folds` make by `scales` (channels,)."""
    for fold in folds:
        fold.tensor.div_(scales.pow(fold.power).view(-1, *[1] * (fold.tensor.ndim - 1)))


def scale_group(group: ScaleGroup, scales: Tensor) -> Tensor:
    """Moves `scales` (channels,) from a group's folds into its readers. Returns the scale of each column."""
    fold_scales(group.folds, scales)
    by_column = scales if group.channels is None else scales[group.channels.to(scales.device)]
    for reader in group.readers:
        reader.weight.mul_(by_column)
    return by_column


def _log_size(squares: Tensor, channels: Tensor) -> Tensor:
    """The logarithm of each channel's root mean square, centred on 0, from the mean squares (columns,)."""
    # On the CPU, because a GPU adds up an index in no fixed order.
    pooled = torch.bincount(channels.cpu(), squares.cpu()).to(squares)
    sizes = pooled.clamp(min=max(pooled.median().item() * 1e-4, 1e-30)).log() / 2
    return sizes - sizes.mean()
