"""The Mamba-2 mixer."""

import math
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.layers.basic import Branch, RMSNorm, linear, parameter
from export.layers.deltanet import ShortConv
from export.step import Step
from quantize.groups import ScaleGroup


class Mamba2(Branch):
    """Dao and Gu's state-space mixer: the scan without its correction, with q = C, k = B, v = x and beta = dt.

    `project` gives z, x, B, C and dt. Heads share B and C within each of `groups`, which the norm also spans.
    """

    def __init__(
        self,
        project: nn.Linear,
        out: nn.Linear,
        *,
        conv: ShortConv,
        a_log: Tensor,
        dt_bias: Tensor,
        skip: Tensor,
        groups: int,
        dt_limits: tuple[float, float] = (0, math.inf),
        norm: RMSNorm | None = None,
        norm_before_gate: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.groups, self.inner = len(a_log), groups, out.in_features
        self.dk, self.dv = (len(conv.weight) - self.inner) // (2 * groups), self.inner // self.heads
        self.dt_limits, self.norm_before_gate = dt_limits, norm_before_gate
        weight, bias, rows = project.weight, project.bias, project.out_features - self.heads
        self.project, self.conv = linear(weight[:rows], None if bias is None else bias[:rows]), conv
        # An error in the decay compounds along the sequence, and these rows are few: they stay in float.
        self.dt = linear(weight[rows:], dt_bias if bias is None else dt_bias + bias[rows:], "float")
        self.rate, self.skip = parameter(-a_log.exp()[:, None]), parameter(skip[:, None])
        self.norm, self.out = norm and RMSNorm(norm.weight.view(groups, -1), norm.eps), out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        keys = self.groups * self.dk
        z, xbc = self.project(x).split([self.inner, self.inner + 2 * keys], 1)
        v, k, q = self.conv(xbc, step, [self.inner, keys, keys])
        v, dt = v.unflatten(1, (-1, self.dv)), F.softplus(self.dt(x)[..., None])
        if self.dt_limits != (0, math.inf):
            dt = dt.clamp(*self.dt_limits)
        rows = q.unflatten(1, (-1, self.dk)), k.unflatten(1, (-1, self.dk)), v, dt * self.rate, dt
        y = step.recur(self, "state", (self.heads, self.dk, self.dv), partial(ops.scan, delta=False), *rows)
        y, gate = (y + self.skip * v).flatten(1), F.silu(z)
        return self.out(self._normed(y) * gate if self.norm_before_gate else self._normed(y * gate))

    def _normed(self, y: Tensor) -> Tensor:
        return y if self.norm is None else self.norm(y.unflatten(1, (self.groups, -1))).flatten(1)

    def readers(self) -> tuple[nn.Linear, ...]:
        return self.project, self.dt

    def scale_groups(self) -> list[ScaleGroup]:
        return [] if self.norm is None else [ScaleGroup((self.out,), self.norm.folds())]
