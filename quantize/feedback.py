"""Rounding with error feedback (GPTQ) and a clipping search.

With the input's second moment factored as H = R R^T, R upper triangular, a weight error E costs |E R|^2. Column j of
E R holds only the errors of columns up to j. So columns are rounded in order, each to the point that cancels what the
earlier ones left in it. This is GPTQ's result from one Cholesky factorization and no inverse.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.errors import QuantizationError
from quantize.formats import Format, QuantizedMatrix
from quantize.moments import Moments
from quantize.rounding import fit_grid, storable

SPANS = (1.15, 1.1, 1.06, 1.03, 1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.8)
"""The grids to try, as shares of a block's range. One that is too wide can still happen to fit well."""
CPU_ROWS, GPU_ROWS = 2048, 32768
"""Rows that are rounded together: on a CPU their trials should stay in cache, and on a GPU fill the device."""


class ErrorFeedback:
    """Quantizes matrices that read one input."""

    def __init__(self, moments: Moments, form: Format) -> None:
        self.form = form
        self.order = _loudest_first(form.pad(moments.second.diagonal()), form.block)
        self.factor = _factor(moments.second, self.order, moments.damping)

    def quantize(self, weight: Tensor) -> QuantizedMatrix:
        """Quantizes (rows, columns)."""
        slabs = weight.split(GPU_ROWS if weight.is_cuda else CPU_ROWS)
        return QuantizedMatrix.stack([self._quantize_slab(slab) for slab in slabs])

    def _arrange(self, weight: Tensor) -> Tensor:
        """Turns (rows, columns) into (padded columns, rows), in the order of rounding."""
        return self.form.pad(weight).T[self.order].contiguous()

    def _quantize_slab(self, weight: Tensor) -> QuantizedMatrix:
        factor, size = self.factor, self.form.block
        errors = self._arrange(weight)  # each block holds its weights until it is rounded
        codes = torch.empty_like(errors, dtype=torch.uint8)
        grids = []
        for start in range(0, len(errors), size):
            block = slice(start, start + size)
            carried = factor[:start, block].T @ errors[:start]
            target = errors[block] + torch.linalg.solve_triangular(factor[block, block].T, carried, upper=False)
            steps, scale, zero = _round_block(target, factor[block, block], self.form)
            errors[block] -= steps * scale
            codes[self.order[block]] = (steps + zero).to(torch.uint8)
            grids.append(torch.stack([scale, zero]))
        scales, zeros = torch.stack(grids, dim=-1)[..., self.order[::size].argsort()]
        by_row = codes.T.reshape(len(weight), -1, size)
        return QuantizedMatrix(self.form, weight.shape[1], by_row, scales.half(), zeros.to(torch.uint8))


def _round_block(target: Tensor, factor: Tensor, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds `target` (block, rows) with feedback on several clipped grids, and keeps each row's best.

    Returns the codes less their zero point (block, rows), the scales (rows,) and the zero points (rows,).
    """
    size, rows = target.shape
    spans = torch.tensor(SPANS if form.bits < 8 else [1.0], device=target.device)  # at 8 bits a search gains nothing
    scale, zero = fit_grid(target.amin(0), target.amax(0), form, spans[:, None])  # (trials, rows)
    lowest, highest = -zero.flatten(), form.top - zero.flatten()
    errors = (target[:, None] / scale).reshape(size, -1)  # in steps; a column holds its target until it is rounded
    steps = torch.empty_like(errors)
    feedback = (factor / factor.diagonal()).T.contiguous()
    for column, (error, step) in enumerate(zip(errors, steps, strict=True)):
        torch.mv(errors[: column + 1].T, feedback[column, : column + 1], out=step)
        error -= step.round_().clamp_(lowest, highest)

    # With the codes fixed, the best scale is a least-squares fit.
    wanted, reached = factor.T @ target, (factor.T @ steps).view(size, -1, rows)
    overlap = (reached * wanted[:, None]).sum(0)
    energy = reached.square_().sum(0)
    scale = storable(torch.where(energy > 0, overlap / energy, scale))
    best = (scale * (scale * energy - 2 * overlap)).min(0).indices * rows + torch.arange(rows, device=target.device)
    return steps[:, best], scale.flatten()[best], zero.flatten()[best]


def _loudest_first(variances: Tensor, block: int) -> Tensor:
    """An order of columns that keeps blocks whole. Loud ones go first, while others can still absorb their error."""
    ranked, within = variances.view(-1, block).sort(dim=1, descending=True, stable=True)
    blocks = ranked.sum(1).argsort(descending=True, stable=True)
    return (blocks[:, None] * block + within[blocks]).flatten()


def _factor(second: Tensor, order: Tensor, damping: float) -> Tensor:
    """The upper triangular R for which R R^T is the damped second moment, padded to whole blocks and in `order`."""
    if missing := len(order) - len(second):
        second = F.pad(second, (0, missing, 0, missing))
    return cholesky(second, order.flip(0), damping).flip(0, 1)


def cholesky(second: Tensor, order: Tensor, damping: float) -> Tensor:
    """The lower triangular factor of a damped second moment, with its channels in `order`."""
    for boost in (1, 10, 100, 1000):  # rounding in float32 can leave a singular moment slightly indefinite
        lower = second[order[:, None], order].T  # LAPACK works in place on a column-major matrix
        lower.diagonal().add_(damping * boost)
        failed = torch.empty((), dtype=torch.int32, device=second.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            return lower
    raise QuantizationError("the second moment of its activations cannot be factored")
