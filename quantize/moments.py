"""Second moments of the activations that matrices read. They stand in for the activations in every search."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from quantize.errors import QuantizationError
from quantize.products import linear

PANEL = 512


class Moments:
    """Sums over tokens, for an input that is `x` in the quantized model and `y` in the float model."""

    def __init__(self, columns: int, device: torch.device | str) -> None:
        self._second = torch.zeros(columns, columns, device=device)
        self._mirrored = True
        self.drift: Tensor | None = None
        """(columns, columns): the sum of x (y - x)^T, if `y` was given."""

    def add(self, x: Tensor, y: Tensor | None = None) -> None:
        """Counts the tokens of `x` and `y`, both (tokens, columns)."""
        channels = x.T.contiguous()
        drifts = None if y is None else (y - x).T.contiguous()
        if drifts is not None and self.drift is None:
            self.drift = torch.zeros_like(self._second)
        for start in range(0, len(channels), PANEL):
            panel = slice(start, start + PANEL)
            # The upper triangle only, which halves the work.
            self._second[: panel.stop, panel] += linear(channels[: panel.stop], channels[panel])
            if drifts is not None and self.drift is not None:
                self.drift[:, panel] += linear(channels, drifts[panel])
        self._mirrored = False

    @property
    def second(self) -> Tensor:
        """(columns, columns): the sum of x x^T."""
        if not self._mirrored:
            if not self._second.diagonal().isfinite().all():
                raise QuantizationError("its activations are not finite on the calibration text")
            for start in range(PANEL, len(self._second), PANEL):
                self._second[start : start + PANEL, :start] = self._second[:start, start : start + PANEL].T
            self._mirrored = True
        return self._second

    def rescale(self, scales: Tensor) -> None:
        """Follows a division of the input by `scales` (columns,)."""
        for moment in (self.second, self.drift):
            if moment is not None:
                moment.div_(scales).div_(scales[:, None])

    def energy(self, weight: Tensor) -> Tensor:
        """The summed square of the outputs of each row of `weight` (rows, columns)."""
        return linear(weight, self.second).mul_(weight).sum(-1)


@contextmanager
def recording(linears: Iterable[nn.Linear]) -> Iterator[dict[nn.Module, Tensor]]:
    """Yields a dictionary that holds the latest input of each linear layer, as (tokens, columns)."""
    inputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[module] = arguments[0].flatten(0, -2)

    with ExitStack() as hooks:
        for module in linears:
            hooks.enter_context(module.register_forward_pre_hook(record))
        yield inputs
