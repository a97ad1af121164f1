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

DAMPING = 0.03
"""The share of the mean variance that is added to every channel's, against dead channels and overfitting."""
DRIFT_SHARE = 0.5
GRIDS = 16
SPANS = (1.05, 0.75)
SHIFT = 0.3
CPU_ROWS, GPU_ROWS = 2048, 32768
"""Rows that are rounded together: on a CPU their trials should stay in cache, and on a GPU fill the device."""


class ErrorFeedback:
    """Quantizes matrices that read one input."""

    def __init__(self, moments: Moments, form: Format, damping: float | None = None) -> None:
        self.form = form
        self.drift = moments.drift
        self.order = _loudest_first(form.pad(moments.second.diagonal()), form.block)
        self.factor = _factor(moments.second, self.order, damping or DAMPING)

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
        owed = torch.zeros_like(errors)
        if self.drift is not None:
            # To match the float model's outputs rather than its weights, start from the error of the earlier layers.
            owed = torch.linalg.solve_triangular(factor, self._arrange(weight @ self.drift), upper=True) * DRIFT_SHARE
        codes = torch.empty_like(errors, dtype=torch.uint8)
        grids = []
        for start in range(0, len(errors), size):
            block = slice(start, start + size)
            carried = torch.addmm(owed[block], factor[:start, block].T, errors[:start])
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
    spans, shifts = _trials(form, target.device)
    scale, zero = fit_grid(target.amin(0), target.amax(0), form, spans, shifts)  # (trials, rows)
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


def _trials(form: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """The spans and shifts of the grids to try, both (trials, 1). At 8 bits clipping gains nothing."""
    if form.bits == 8:
        return torch.ones(1, 1, device=device), torch.zeros(1, 1, device=device)
    shifts = torch.tensor([-SHIFT, SHIFT], device=device).repeat(GRIDS // 2)
    return torch.linspace(*SPANS, GRIDS, device=device)[:, None], shifts[:, None]


def _loudest_first(variances: Tensor, block: int) -> Tensor:
    """An order of the columns that keeps blocks whole. Loud ones go first, while others can still absorb their error."""
    ranked, within = variances.view(-1, block).sort(dim=1, descending=True, stable=True)
    blocks = ranked.sum(1).argsort(descending=True, stable=True)
    return (blocks[:, None] * block + within[blocks]).flatten()


def _factor(second: Tensor, order: Tensor, damping: float) -> Tensor:
    """The upper triangular R whose R R^T is the damped second moment, at a mean variance of 1, in the given order."""
    if missing := len(order) - len(second):
        second = F.pad(second, (0, missing, 0, missing))
    level = second.diagonal().mean().item() or 1.0
    backwards = order.flip(0)
    for boost in (1, 10, 100, 1000):  # rounding in float32 can leave a singular moment slightly indefinite
        lower = second[backwards[:, None], backwards].T  # LAPACK works in place on a column-major matrix
        lower.diagonal().add_(level * damping * boost)
        failed = torch.empty((), dtype=torch.int32, device=second.device)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            return lower.flip(0, 1)
    raise QuantizationError("the second moment of its activations cannot be factored")
