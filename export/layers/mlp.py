"""The feed-forward branch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from export.layers.basic import Branch, RMSNorm, row_folds
from export.step import Step
from quantize.groups import ScaleGroup


def squared_relu(x: Tensor) -> Tensor:
    """In float32, because the square of a float16 overflows from 256 on."""
    return x.float().relu().square()


@dataclass(frozen=True)
class Activation:
    """If it is `gated`, the first half of the last axis passes through `function` and multiplies the second."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    interleaved: bool = False
    """Whether the two alternate instead."""

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return self.function(x)
        gate, up = x.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else x.chunk(2, -1)
        return self.function(gate) * up


SWIGLU, SQUARED_RELU = Activation(F.silu, gated=True), Activation(squared_relu, gated=False)


class MLP(Branch):
    """down(norm(activation(up(x)))), where the norm is optional."""

    def __init__(
        self, up: nn.Linear, down: nn.Linear, activation: Activation = SWIGLU, norm: RMSNorm | None = None
    ) -> None:
        super().__init__()
        self.up, self.down, self.activation, self.norm = up, down, activation, norm

    def forward(self, x: Tensor, step: Step | None = None) -> Tensor:
        inner = self.activation(self.up(x))
        return self.down(inner if self.norm is None else self.norm(inner))

    def readers(self) -> tuple[nn.Linear, ...]:
        return (self.up,)

    def scale_groups(self) -> list[ScaleGroup]:
        if self.norm is not None:
            return [ScaleGroup((self.down,), self.norm.folds())]
        if self.activation.gated:
            rows = slice(1, None, 2) if self.activation.interleaved else slice(self.down.in_features, None)
            return [ScaleGroup((self.down,), row_folds(self.up, rows))]
        if self.activation == SQUARED_RELU:
            return [ScaleGroup((self.down,), row_folds(self.up, slice(None), power=0.5))]
        return []
