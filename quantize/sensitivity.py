"""How much KL divergence each format would cost in each matrix.

Near the float model, KL = 1/2 E[(g . d)^2], where d is the error in a matrix's output and g is the gradient there of
the log-likelihood of tokens drawn from the model itself. One backward pass therefore prices every matrix.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from quantize.feedback import ErrorFeedback
from quantize.formats import Format
from quantize.layer import SAMPLE_ROWS, quantized_linears
from quantize.moments import Moments
from quantize.rounding import round_to_nearest

Costs = dict[Format, float]
COARSE = {Format(4, block, zeros=True) for block in (16, 32, 64)}
FINE_SHARES, FINE_RUN = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4), 16
"""The shares of a matrix's rows that may be fine, rounded to a multiple that suits the kernels."""


class Sensitivity:
    """One matrix's inputs, and the gradients at its outputs."""

    def __init__(self, rows: int, columns: int, device: torch.device | str) -> None:
        self.row_weights = torch.zeros(rows, device=device)
        # Error feedback fits the tokens it sees, so its gain is measured on others.
        self.fitted, self.scored = Moments(columns, device), Moments(columns, device)
        self.tokens = 0

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """Counts `x` (tokens, columns) and `gradient` (tokens, rows)."""
        squares, half = gradient.square(), len(x) // 2
        self.row_weights += squares.sum(0)
        self.fitted.add(x[:half])
        self.scored.add(x[half:] * squares[half:].sum(1, keepdim=True).sqrt())
        self.tokens += len(x) - half

    def rows(self) -> Tensor:
        """A sample of row numbers, in which each row's share follows its squared gradient."""
        totals = self.row_weights.cpu().double().cumsum(0)
        marks = (torch.arange(SAMPLE_ROWS) + 0.5) / SAMPLE_ROWS * totals[-1]
        return torch.searchsorted(totals, marks).clamp(max=len(totals) - 1)

    def costs(self, sample: Tensor, formats: Sequence[Format], calibrated: bool) -> Costs:
        """The KL of each format, from the weights of `rows()`."""

        def divergence(quantized: Tensor) -> float:
            return self.scored.energy(sample - quantized).mean().item() / 2 / max(self.tokens, 1)

        costs = {form: divergence(round_to_nearest(sample, form).dequantize()) for form in formats}
        # Feedback removes about the same share of the error in every format, so it is run for one.
        if calibrated and costs[probe := formats[0]] > 0:
            share = divergence(ErrorFeedback(self.fitted, probe).quantize(sample).dequantize()) / costs[probe]
            costs = {form: cost * share for form, cost in costs.items()}
        return costs

    def costs_with_fine_rows(self, weight: Tensor, costs: Costs) -> Costs:
        """For the formats that can have fine rows, the KL with several numbers of the most sensitive."""
        shares, ranked = (self.row_weights * weight.square().mean(1)).sort(descending=True, stable=True)
        left, rows = 1 - shares.cpu().cumsum(0) / shares.sum().clamp(min=1e-30).cpu(), tuple(ranked.tolist())
        counts = sorted({round(len(rows) * share / FINE_RUN) * FINE_RUN for share in FINE_SHARES} - {0})
        return {
            replace(form, fine_rows=rows[:count]): cost * left[count - 1].item()
            for form, cost in costs.items()
            for count in counts
            if form in COARSE and count < len(rows)
        }


def lookup_costs(rows: Tensor, gradient: Tensor, formats: Sequence[Format]) -> Costs:
    """The KL of each format in an embedding, from the rows looked up and their gradients, both (tokens, hidden)."""
    errors = {form: rows - round_to_nearest(rows, form).dequantize() for form in formats}
    return {form: (error * gradient).square().sum(1).mean().item() / 2 for form, error in errors.items()}


def layer_costs(
    layer: nn.Module,
    forward: Callable[[Tensor], Tensor],
    inputs: Tensor,
    gradients: Tensor,
    formats: Mapping[str, Sequence[Format]],
    calibrated: bool,
) -> dict[str, Costs]:
    """Prices a layer's matrices, and moves `gradients` from its outputs to its `inputs`, in place.

    Both are (windows, tokens, hidden).
    """
    linears = quantized_linears(layer)
    found = {each: Sensitivity(each.out_features, each.in_features, each.weight.device) for each in linears.values()}

    def watch(linear: nn.Linear, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        x = arguments[0].detach().flatten(0, -2)
        output.register_hook(lambda gradient: found[linear].add(x, gradient.flatten(0, -2)))

    with ExitStack() as hooks, torch.enable_grad():
        for linear in found:
            hooks.enter_context(linear.register_forward_hook(watch))
        for x, gradient in zip(inputs, gradients, strict=True):
            x = x.detach().requires_grad_()
            output = forward(x)
            gradient.copy_(torch.autograd.grad(output, x, gradient.to(output.device))[0])
    priced = {}
    for name, linear in linears.items():
        costs = found[linear].costs(linear.weight[found[linear].rows()], formats[name], calibrated)
        priced[name] = costs | found[linear].costs_with_fine_rows(linear.weight, costs)
    return priced
