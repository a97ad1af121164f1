"""Error feedback across a matrix's rows, where the loss cannot tell their errors apart.

The second moment of the loss's gradients at the outputs is modelled as D + L L^T, with D diagonal and L of few columns.
Errors e then cost e^T D e + |L^T e|^2. Rows are rounded in groups, and each is first moved to its share of what best
cancels the L^T e of those before it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from quantize.feedback import cholesky
from quantize.formats import QuantizedMatrix
from quantize.products import linear

RANK, GROUPS = 512, 16
DOUBT = 1.5
"""Each row's own error counts this much more than was measured, or the feedback would fit the calibration text."""
FLOOR, CEILING = 0.3, 8.0
"""Each row counts as at least and at most about so many median rows, so that none is moved far for another's sake."""
_TINY = 1e-30


class Coupling:
    """Sketches the gradients at one matrix's outputs in a single pass, by Nyström's method."""

    def __init__(self, rows: int, device: torch.device | str) -> None:
        self._probes = torch.randn(min(RANK, rows), rows, generator=torch.Generator().manual_seed(0)).to(device)
        self._sketch, self._squares = torch.zeros_like(self._probes), torch.zeros(rows, device=device)
        self._units: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        """Counts `gradient` (tokens, rows). A few tokens have most of it, so loud ones are turned down."""
        if self._units is None:
            self._units = (sizes := gradient.norm(dim=0)) + 0.01 * sizes.mean() + _TINY
        gradient = gradient / self._units
        gradient /= gradient.norm(dim=1, keepdim=True).sqrt() + _TINY
        self._sketch += linear(linear(self._probes, gradient), gradient.T)
        self._squares += gradient.square().sum(0)

    def summary(self, weight: Tensor) -> Tensor:
        """For each row, its importance and its row of L, in units that no scale on the row changes."""
        if self._units is None:  # the text never reached it
            return weight.new_zeros(len(weight), 2).cpu()
        core, sizes = linear(self._sketch, self._probes), self._squares.sqrt()
        lower = cholesky(core, torch.arange(len(core)), 1e-5 * core.diagonal().mean().item() + _TINY)
        loadings = torch.linalg.solve_triangular(lower, self._sketch, upper=False) / (sizes + _TINY)
        return torch.column_stack([sizes * self._units * weight.norm(dim=1), loadings.T]).cpu()


@contextmanager
def sketching(linears: Mapping[str, nn.Linear], keep: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Watches the backward passes meanwhile, and then gives `keep` the name and the summary of each matrix."""
    couplings = {name: Coupling(each.out_features, each.weight.device) for name, each in linears.items()}

    def watch(coupling: Coupling, _: nn.Linear, __: object, output: Tensor) -> None:
        output.register_hook(lambda gradient: coupling.add(gradient.flatten(0, -2)))

    with ExitStack() as hooks:
        for name, each in linears.items():
            hooks.enter_context(each.register_forward_hook(partial(watch, couplings[name])))
        yield
    for name, each in linears.items():
        keep(name, couplings[name].summary(each.weight))


def quantize_in_groups(
    weight: Tensor, summary: Tensor, quantize: Callable[[Tensor], QuantizedMatrix], last: Sequence[int]
) -> tuple[QuantizedMatrix, Tensor]:
    """Rounds the most important rows first, but for the `last`. Also returns the weights that they were moved to."""
    importance, loadings = summary[:, 0].to(weight), summary[:, 1:].to(weight)
    importance = (importance / (importance.median() + _TINY)).clamp(1e-3, CEILING)
    units = (importance / weight.norm(dim=1).clamp(min=1e-12))[:, None]
    shares = loadings / (1 + DOUBT - loadings.square().sum(1).clamp(max=1) + FLOOR / importance.square())[:, None]
    ranked, ending = importance.argsort(descending=True, stable=True), torch.tensor(last).long().to(weight.device)
    groups = [*ranked[~torch.isin(ranked, ending)].chunk(GROUPS), *[ending] * bool(last)]

    moved, parts = weight.clone(), []
    carried = weight.new_zeros(loadings.shape[1], weight.shape[1])
    precision = (loadings.T @ shares).double() + torch.eye(len(carried), device=weight.device)  # of the rows to come
    for rows in groups:
        moved[rows] += torch.linalg.solve(precision, shares[rows].T.double()).T.float() @ carried / units[rows]
        parts.append(quantize(moved[rows]))
        carried += loadings[rows].T @ (units[rows] * (weight[rows] - parts[-1].dequantize()))
        precision -= loadings[rows].T @ shares[rows]
    return QuantizedMatrix.stack(parts, torch.cat(groups).argsort()), moved
