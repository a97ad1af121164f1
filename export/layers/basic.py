"""Linear layers, norms, the MLP, and the residual structure around them."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.step import Step
from quantize.groups import Fold, ScaleGroup

Storage = Literal["blocks", "float", "ternary"]


def parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.contiguous(), requires_grad=False)


class Linear(nn.Linear):
    """A linear layer around existing tensors, which says how its weight is to be stored."""

    def __init__(self, weight: Tensor, bias: Tensor | None, storage: Storage) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight, self.storage = parameter(weight), storage
        self.register_parameter("bias", None if bias is None else parameter(bias))


def linear(weight: Tensor, bias: Tensor | None = None, storage: Storage = "blocks") -> nn.Linear:
    return Linear(weight, bias, storage)


def merge(*layers: nn.Linear) -> nn.Linear:
    """Stacks layers that read the same input, so that they cost one matrix product."""
    biases = [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers]
    bias = torch.cat(biases) if any(each.bias is not None for each in layers) else None
    return linear(torch.cat([each.weight for each in layers]), bias, getattr(layers[0], "storage", "blocks"))


def row_folds(layer: nn.Linear, rows: slice, power: float = 1.0) -> tuple[Fold, ...]:
    """The folds that rescale some of a layer's outputs."""
    return tuple(Fold(tensor[rows], power) for tensor in (layer.weight, layer.bias) if tensor is not None)


class RMSNorm(nn.Module):
    """Normalizes the last axis. A weight of shape (heads, size) gives each head its own."""

    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = parameter(weight), eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)

    def folds(self) -> tuple[Fold, ...]:
        return (Fold(self.weight.view(-1)),)


class Branch(nn.Module):
    """What a residual connection adds to the stream: `forward(x, step)`."""

    def readers(self) -> tuple[nn.Linear, ...]:
        """Every linear layer that reads x. Nothing else may read it, so that AWQ can rescale it."""
        raise NotImplementedError


class MLP(Branch):
    """down(silu(gate) * up), where `up` holds the gate's rows and then its own."""

    def __init__(self, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.up, self.down = up, down

    def forward(self, x: Tensor, step: Step) -> Tensor:
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)

    def readers(self) -> tuple[nn.Linear, ...]:
        return (self.up,)

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.down,), row_folds(self.up, slice(self.down.in_features, None)))]


class Residual(nn.Module):
    """x + branch(norm(x)), with the stream x in float32."""

    def __init__(self, norm: RMSNorm, branch: Branch) -> None:
        super().__init__()
        self.norm, self.branch = norm, branch

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return x + self.branch(self.norm(x), step)

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup(self.branch.readers(), self.norm.folds())]


class Block(nn.Module):
    """A layer: its named stages, in order."""

    def __init__(self, **stages: nn.Module) -> None:
        super().__init__()
        for name, stage in stages.items():
            self.add_module(name, stage)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        for stage in self.children():
            x = stage(x, step)
        return x
