"""The Gated DeltaNet mixer."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.layers.basic import Branch, RMSNorm, linear, merge, parameter
from export.step import Step
from quantize.groups import ScaleGroup


class ShortConv(nn.Module):
    """A causal depthwise convolution with weight (channels, 1, taps), whose outputs are split and passed through SiLU."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight, self.bias = parameter(weight[..., None]), None if bias is None else parameter(bias)

    def forward(self, x: Tensor, step: Step, sizes: list[int]) -> list[Tensor]:
        channels, _, taps, _ = self.weight.shape
        convolve = partial(ops.short_conv, weight=self.weight, bias=self.bias)
        y = step.recur(self, "window", (taps - 1, channels), convolve, x.float())
        return [F.silu(part) for part in y.split(sizes, 1)]  # DirectML splits for free into elementwise operators


class GatedDeltaNet(Branch):
    """Yang, Kautz and Hatamizadeh's gated delta rule, as Qwen uses it.

    `qkv` gives all queries, all keys, then all values. `a` and `b` give each value head's decay and write strength.
    """

    def __init__(
        self,
        qkv: nn.Linear,
        z: nn.Linear,
        a: nn.Linear,
        b: nn.Linear,
        out: nn.Linear,
        *,
        conv: ShortConv,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: RMSNorm,
        key_heads: int,
    ) -> None:
        super().__init__()
        self.heads, self.key_heads, self.dv = len(a_log), key_heads, len(norm.weight)
        self.dk = (qkv.out_features - z.out_features) // (2 * key_heads)
        self.project, self.conv = merge(qkv, z), conv
        # An error in the decay compounds along the sequence, and these rows are few: they stay in float.
        self.gates, self.rate = merge(linear(a.weight, dt_bias, "float"), b), parameter(-a_log.exp()[:, None])
        # A weight for each head gives AWQ a place for the scale of `out`. The norm also undoes the queries'
        # factor of dk^-0.5, so that factor moves into its epsilon.
        self.norm, self.out = RMSNorm(norm.weight.repeat(self.heads, 1), norm.eps * self.dk), out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        keys, values = self.key_heads * self.dk, self.heads * self.dv
        qkv, z = self.project(x).split([2 * keys + values, values], 1)
        qk, v = self.conv(qkv, step, [2 * keys, values])
        unit = torch.full((self.dk,), self.dk**-0.5, device=x.device)  # turns an RMS norm into an L2 norm
        q, k = ops.rms_norm(qk.unflatten(1, (-1, self.dk)), unit, 1e-6 / self.dk).chunk(2, 1)
        a, b = self.gates(x)[..., None].chunk(2, 1)
        rows = q, k, v.unflatten(1, (-1, self.dv)), F.softplus(a) * self.rate, b.sigmoid()
        output = step.recur(self, "state", (self.heads, self.dk, self.dv), partial(ops.scan, delta=True), *rows)
        return self.out(self.norm(output).to(z.dtype).flatten(1) * F.silu(z))

    def readers(self) -> tuple[nn.Linear, ...]:
        return self.project, self.gates

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.out,), self.norm.folds())]
