"""The mixers of the delta rule, and the short convolution before them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.layers.basic import Branch, RMSNorm, linear, merge, parameter
from export.step import Step
from quantize.groups import ScaleGroup


class ShortConv(nn.Module):
    """A causal depthwise convolution with weight (channels, 1, taps), whose outputs are split and pass through SiLU."""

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
        self.norm, self.out = _output_norm(norm, self.heads, self.dk), out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        keys, values = self.key_heads * self.dk, self.heads * self.dv
        qkv, z = self.project(x).split([2 * keys + values, values], 1)
        qk, v = self.conv(qkv, step, [2 * keys, values])
        q, k = _unit_heads(qk, self.dk).chunk(2, 1)
        g, beta = ops.delta_gates(x, self.gates.weight, self.gates.bias, self.rate)
        rows = q, k, v.unflatten(1, (-1, self.dv)), g, beta
        output = step.recur(self, "state", (self.heads, self.dk, self.dv), partial(ops.scan, delta=True), *rows)
        return self.out(ops.gated_norm(output, z, self.norm.weight, self.norm.eps))

    def readers(self) -> tuple[nn.Linear, ...]:
        return self.project, self.gates

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.out,), self.norm.folds())]


class KimiDelta(Branch):
    """The delta rule with a decay for each key channel. `forget` and `gate` each pass through a bottleneck."""

    def __init__(
        self,
        qkv: nn.Linear,
        b: nn.Linear,
        out: nn.Linear,
        *,
        forget: tuple[nn.Linear, nn.Linear],
        gate: tuple[nn.Linear, nn.Linear],
        conv: ShortConv,
        a_log: Tensor,
        dt_bias: Tensor,
        norm: RMSNorm,
    ) -> None:
        super().__init__()
        self.heads, self.size = len(a_log), len(norm.weight)
        self.project, self.conv, self.gate = merge(qkv, gate[0]), conv, gate[1]
        self.gates = merge(linear(forget[0].weight, storage="float"), b)
        self.forget, self.rate = linear(forget[1].weight, dt_bias, "float"), parameter(-a_log.exp()[:, None])
        self.norm, self.out = _output_norm(norm, self.heads, self.size), out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        inner, by_head = self.heads * self.size, (self.heads, self.size)
        qkv, gate = self.project(x).split([3 * inner, self.gate.in_features], 1)
        qk, v = self.conv(qkv, step, [2 * inner, inner])
        forget, b = self.gates(x).split([self.forget.in_features, self.heads], 1)
        g = F.softplus(self.forget(forget)).unflatten(1, by_head) * self.rate
        rows = *_unit_heads(qk, self.size).chunk(2, 1), v.unflatten(1, by_head), g, b.sigmoid()[..., None]
        output = step.recur(self, "state", (*by_head, self.size), partial(ops.scan, delta=True), *rows)
        return self.out(self.norm(output).flatten(1) * self.gate(gate).sigmoid())

    def readers(self) -> tuple[nn.Linear, ...]:
        return self.project, self.gates

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.out,), self.norm.folds())]


def _unit_heads(x: Tensor, size: int) -> Tensor:
    """(tokens, heads * size) to (tokens, heads, size), with each head of length 1."""
    unit = torch.full((size,), size**-0.5, device=x.device)  # turns an RMS norm into an L2 norm
    return ops.rms_norm(x.unflatten(1, (-1, size)), unit, 1e-6 / size)


def _output_norm(norm: RMSNorm, heads: int, dk: int) -> RMSNorm:
    """A weight for each head gives AWQ a place for the scale of the output matrix.

    The norm also undoes the queries' factor of dk^-0.5, so that factor moves into its epsilon.
    """
    return RMSNorm(norm.weight.repeat(heads, 1), norm.eps * dk)
