"""Lightning attention."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.layers.basic import Branch, RMSNorm, merge, parameter
from export.step import Step
from quantize.groups import ScaleGroup


class LightningAttention(Branch):
    """Linear attention whose heads forget at fixed rates. `qkv` gives all queries, all keys, then all values."""

    def __init__(self, qkv: nn.Linear, gate: nn.Linear, out: nn.Linear, *, rates: Tensor, norm: RMSNorm) -> None:
        super().__init__()
        self.heads, self.size = len(rates), out.in_features // len(rates)
        self.project, self.log_decay = merge(qkv, gate), parameter(-rates[:, None])
        self.norm, self.out = norm, out

    def forward(self, x: Tensor, step: Step) -> Tensor:
        *qkv, gate = self.project(x).unflatten(1, (-1, self.size)).chunk(4, 1)
        ones = (step.positions >= 0).float().view(-1, 1, 1).expand(-1, self.heads, 1)  # one row for each token
        rows = *(F.silu(part.float()) for part in qkv), ones * self.log_decay, ones
        output = step.recur(self, "state", (self.heads, self.size, self.size), partial(ops.scan, delta=False), *rows)
        return self.out(self.norm(output.flatten(1)) * gate.sigmoid().flatten(1))

    def readers(self) -> tuple[nn.Linear, ...]:
        return (self.project,)

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.out,), self.norm.folds())]
