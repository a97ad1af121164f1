"""Linear layers, norms, and the residual structure around a branch."""

from typing import Literal

import torch
from torch import Tensor, nn

from export import ops
from export.step import Step
from quantize.groups import Fold, ScaleGroup

Storage = Literal["blocks", "float", "ternary", "stacked"]
"""Quantized; left in float32; already -1, 0 or 1 times a scale for each row; or quantized one expert at a time."""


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
    biases = (each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers)
    bias = torch.cat(tuple(biases)) if any(each.bias is not None for each in layers) else None
    return linear(torch.cat([each.weight for each in layers]), bias, getattr(layers[0], "storage", "blocks"))


def scaled(layer: nn.Linear, outputs: float | Tensor = 1.0, inputs: float = 1.0) -> nn.Linear:
    """The layer that computes `layer(x * inputs) * outputs`, where `outputs` is a number or one for each row."""
    weight = layer.weight * (outputs[:, None] if isinstance(outputs, Tensor) else outputs) * inputs
    return linear(weight, None if layer.bias is None else layer.bias * outputs, getattr(layer, "storage", "blocks"))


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
        """Every linear layer that reads x. A branch that names none is left out of AWQ's scaling."""
        return ()

    def input_folds(self) -> tuple[Fold, ...]:
        """What makes up for AWQ's scale on x wherever something other than `readers` reads it."""
        return ()


def _readers(branch: nn.Module) -> tuple[nn.Linear, ...]:
    return tuple(branch.readers()) if isinstance(branch, Branch) else ()


class Parallel(Branch):
    """The sum of named branches that read the same input."""

    def __init__(self, **branches: Branch) -> None:
        super().__init__()
        self.branches = tuple(branches.values())
        for name, branch in branches.items():
            self.add_module(name, branch)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        first, *others = (branch(x, step) for branch in self.branches)
        return sum(others, first)

    def readers(self) -> tuple[nn.Linear, ...]:
        """None if any branch names none, because that one would read a scaled x and not make up for it."""
        named = [_readers(branch) for branch in self.branches]
        return sum(named, ()) if all(named) else ()

    def input_folds(self) -> tuple[Fold, ...]:
        return tuple(fold for branch in self.branches for fold in branch.input_folds())


class Residual(nn.Module):
    """x + branch(norm(x)), with the stream x in float32."""

    def __init__(self, norm: RMSNorm, branch: Branch) -> None:
        super().__init__()
        self.norm, self.branch = norm, branch

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return x + self.branch(self.norm(x), step)

    def scale_groups(self) -> list[ScaleGroup]:
        readers = _readers(self.branch)
        return [ScaleGroup(readers, self.folds())] if readers and isinstance(self.norm, RMSNorm) else []

    def folds(self) -> tuple[Fold, ...]:
        return self.norm.folds() + self.branch.input_folds()


class NormedResidual(Residual):
    """kept * norm(x) + branch(norm(x))."""

    def __init__(self, norm: RMSNorm, branch: Branch, kept: float) -> None:
        super().__init__(norm, branch)
        self.kept = parameter(torch.full_like(norm.weight, kept))

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.norm(x)
        return x * self.kept + self.branch(x, step)

    def folds(self) -> tuple[Fold, ...]:
        return (*super().folds(), Fold(self.kept, -1))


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
