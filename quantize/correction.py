"""Lets a matrix that adds to the residual stream take back some of the error that is already there.

A part of that error can be predicted from the matrix's own input. The least-squares prediction joins its weights.
"""

import torch
from torch import Tensor

from quantize.feedback import cholesky
from quantize.moments import Moments
from quantize.products import linear

DOUBT, DOUBT_PER_COLUMN = 2**15, 16
"""The fit is held back as if so many more tokens had shown no error. Without that it learns the text by heart."""


class Correction:
    def __init__(self, weight: Tensor) -> None:
        self._inputs, self._overlap = Moments(weight.shape[1], weight.device), torch.zeros_like(weight)
        self._tokens = 0

    def add(self, x: Tensor, found: Tensor, expected: Tensor) -> None:
        """Counts the matrix's input (tokens, columns), with the stream after it and the float model's (tokens, rows).

        Errors count relative to the stream's size, as the next norm will see them.
        """
        sizes = expected.norm(dim=1, keepdim=True).clamp(min=1e-6)
        self._inputs.add(x := x / sizes)
        self._overlap += linear(((expected - found) / sizes).T, x.T)
        self._tokens += len(x)

    def solve(self) -> Tensor:
        """What to add to the weights. It uses up the counts."""
        second = self._inputs.second
        ridge = (DOUBT + DOUBT_PER_COLUMN * len(second)) / self._tokens * self._inputs.typical_variance
        lower, solved = cholesky(second, torch.arange(len(second)), ridge), self._overlap.T
        torch.linalg.solve_triangular(lower, solved, upper=False, out=solved)  # `cholesky_solve` would copy both
        return torch.linalg.solve_triangular(lower.T, solved, upper=True, out=solved).T
