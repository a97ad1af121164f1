"""Second moments of the activations that matrices read. They stand in for the activations in every search."""

import torch
from torch import Tensor

from quantize.errors import QuantizationError
from quantize.products import linear

PANEL = 512
DAMPING = 0.3


class Moments:
    """The sum of x x^T over the tokens x of one input."""

    def __init__(self, columns: int, device: torch.device | str) -> None:
        self._second = torch.zeros(columns, columns, device=device)
        self._mirrored = True

    def add(self, x: Tensor) -> None:
        """Counts `x` (tokens, columns), in the upper triangle only, which halves the work."""
        channels = x.T.contiguous()
        for start in range(0, len(channels), PANEL):
            stop = start + PANEL
            self._second[:stop, start:stop] += linear(channels[:stop], channels[start:stop])
        self._mirrored = False

    @property
    def second(self) -> Tensor:
        """(columns, columns)."""
        if not self._mirrored:
            if not self._second.diagonal().isfinite().all():
                raise QuantizationError("its activations are not finite on the calibration text")
            for start in range(PANEL, len(self._second), PANEL):
                self._second[start : start + PANEL, :start] = self._second[:start, start : start + PANEL].T
            self._mirrored = True
        return self._second

    @property
    def typical_variance(self) -> float:
        """The median, because a few huge channels would swamp the mean."""
        variances = self.second.diagonal()
        return variances.median().item() or variances.mean().item() or 1.0

    @property
    def damping(self) -> float:
        """What a search adds to each channel's variance, since later text will use channels that this left quiet."""
        return DAMPING * self.typical_variance

    def rescale(self, scales: Tensor) -> None:
        """Follows a division of the input by `scales` (columns,)."""
        self.second.div_(scales).div_(scales[:, None])

    def energy(self, weight: Tensor) -> Tensor:
        """The summed square of the outputs of each row of `weight` (rows, columns)."""
        return linear(weight, self.second).mul_(weight).sum(-1)
