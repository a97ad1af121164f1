"""Grouped-query attention."""

import torch
from torch import Tensor, nn

from export import ops
from export.layers.basic import Branch, RMSNorm, merge, row_folds, scaled
from export.step import Step
from quantize.groups import ScaleGroup


class Attention(Branch):
    """Causal attention, with optional rotary `frequencies`, `norms` on each query and key head, and a sigmoid `gate`.

    `rotary_gain` multiplies the rotated channels of queries and keys. `out_norm` spans the outputs of all heads.
    """

    def __init__(
        self,
        q: nn.Linear,
        k: nn.Linear,
        v: nn.Linear,
        out: nn.Linear,
        *,
        head_size: int,
        frequencies: Tensor | None,
        rotary_gain: float = 1.0,
        norms: tuple[RMSNorm, RMSNorm] | None = None,
        gate: nn.Linear | None = None,
        out_norm: RMSNorm | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads = q.out_features // head_size, k.out_features // head_size
        self.head_size, self.frequencies, self.gated = head_size, frequencies, gate is not None
        # The softmax's scale, and the gain of both sides, go into the last weight that touches the queries.
        scale, self.norm = q.weight.new_full((head_size,), head_size**-0.5), None
        if frequencies is not None:
            scale[: 2 * len(frequencies)] *= rotary_gain**2
        if norms:
            weights = (norms[0].weight * scale).expand(self.heads, -1), norms[1].weight.expand(self.kv_heads, -1)
            self.norm = RMSNorm(torch.cat(weights), norms[0].eps)
        else:
            q = scaled(q, scale.repeat(self.heads))
        self.project, self.out_norm, self.out = merge(q, k, v, *([gate] if gate else [])), out_norm, out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        projected = self.project(x).unflatten(1, (-1, self.head_size))
        qk, v, *gate = projected.split([self.heads + self.kv_heads, self.kv_heads] + [self.heads] * self.gated, 1)
        if self.norm is not None:
            qk = self.norm(qk)
        if self.frequencies is not None:
            qk = ops.rotate(qk.float(), *ops.rotation(step.rotary_positions, self.frequencies))
        q, k = qk.to(v.dtype).split([self.heads, self.kv_heads], 1)
        output = step.attend(self, q, k, v)
        output = (output * gate[0].sigmoid() if gate else output).flatten(1)
        return self.out(output if self.out_norm is None else self.out_norm(output))

    def readers(self) -> tuple[nn.Linear, ...]:
        return (self.project,)

    def sink_readers(self) -> tuple[nn.Linear, ...]:
        """Those whose error on a text's first token reaches all later ones, which lean on its keys and values."""
        return (self.project,)

    def scale_groups(self) -> list[ScaleGroup]:
        if self.out_norm is not None:
            return [ScaleGroup((self.out,), self.out_norm.folds())]
        width = self.kv_heads * self.head_size
        start = self.out.in_features + width
        channels = torch.arange(width, device=self.out.weight.device).view(self.kv_heads, -1)
        shared = channels.repeat_interleave(self.heads // self.kv_heads, 0).flatten()
        return [ScaleGroup((self.out,), row_folds(self.project, slice(start, start + width)), shared)]
