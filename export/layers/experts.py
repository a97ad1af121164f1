"""Mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from export.layers.basic import Branch, linear, parameter
from export.layers.mlp import MLP, SWIGLU, Activation
from export.step import Step
from quantize.groups import Fold


class Router(nn.Module):
    """Gives each token's `active` experts and their shares, both (tokens, active). The shares sum to `scale`.

    They come from a softmax, or with a `bias` from sigmoids. The bias sways the choice but not the shares.
    """

    def __init__(self, weight: Tensor, active: int, scale: float = 1.0, bias: Tensor | None = None) -> None:
        super().__init__()
        self.score, self.active, self.scale = linear(weight, storage="float"), active, scale
        self.bias = None if bias is None else parameter(bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.bias is None:
            logits, chosen = self.score(x).topk(self.active)
            shares = logits.softmax(1)
        else:
            scores = self.score(x).sigmoid()
            chosen = (scores + self.bias).topk(self.active).indices
            shares = scores.gather(1, chosen)
            shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
        return chosen, shares if self.scale == 1 else shares * self.scale


class Experts(nn.Module):
    """MLPs that are never in memory together: `read(index)` fetches the up and down weights of one.

    `up` and `down` hold no data. They stand for the bundle's two matrices, in which the experts' rows are stacked.
    The rows of an expert's gate come first in `read`, and alternate with the others in the bundle, as `QMoE` needs.
    """

    def __init__(
        self,
        read: Callable[[int], tuple[Tensor, Tensor]],
        count: int,
        hidden: int,
        inner: int,
        activation: Activation = SWIGLU,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self.read = partial(_interleaved, read) if activation.gated else read
        self.count, self.activation = count, replace(activation, interleaved=activation.gated)
        self.up = linear(torch.empty(count * inner * (1 + activation.gated), hidden, device="meta"), storage="stacked")
        self.down = linear(torch.empty(count * hidden, inner, device="meta"), storage="stacked")
        self.column_scales = torch.ones(hidden, device=device)
        """AWQ's scales on the input, which each expert takes on as it is read."""
        self.prepare: Callable[[MLP], None] | None = None
        """Sees each expert as it is read."""
        self.stand_in: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
        """Answers in place of the experts, while calibration runs them apart."""

    def expert(self, index: int) -> MLP:
        up, down = (weight.to(self.column_scales.device) for weight in self.read(index))
        expert = MLP(linear(up * self.column_scales), linear(down), self.activation)
        if self.prepare:
            self.prepare(expert)
        return expert

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        if self.stand_in:
            return self.stand_in(x, chosen, shares)
        output = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == index)
            output.index_add_(0, tokens, self.expert(index)(x[tokens]) * shares[tokens, ranks, None])
        return output


def _interleaved(read: Callable[[int], tuple[Tensor, Tensor]], index: int) -> tuple[Tensor, Tensor]:
    up, down = read(index)
    return torch.stack(up.chunk(2), 1).view(up.shape), down


class Mixture(Branch):
    """Routed experts, and perhaps a `shared` one for all tokens, with a sigmoid `gate`.

    It must be a layer's last branch, because calibration adds the experts' outputs to the layer's one at a time.
    """

    def __init__(self, router: Router, experts: Experts, shared: MLP | None = None, gate: Tensor | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.shared = router, experts, shared
        self.gate = None if gate is None else linear(gate, storage="float")

    def forward(self, x: Tensor, step: Step) -> Tensor:
        routed = step.route(self.experts, x, *self.router(x))
        if self.shared is None:
            return routed
        return routed + (self.shared(x) if self.gate is None else self.shared(x) * self.gate(x).sigmoid())

    def readers(self) -> tuple[nn.Linear, ...]:
        return tuple(each for each in (self.shared and self.shared.up, self.router.score, self.gate) if each)

    def input_folds(self) -> tuple[Fold, ...]:
        return (Fold(self.experts.column_scales, -1),)
