"""How a layer tells AWQ where a scale can be hidden."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Fold:
    """A parameter, or a view of its rows, whose first axis makes the channels of an activation.

    Scaling the columns that read the activation by `s` divides `tensor` by `s ** power`, in place.
    """

    tensor: Tensor
    power: float = 1.0


@dataclass(frozen=True)
class ScaleGroup:
    """Linear layers that read one activation, and the parameters that can rescale it exactly."""

    readers: tuple[nn.Linear, ...]
    folds: tuple[Fold, ...]
    channels: Tensor | None = None
    """For each column of the readers, the channel of the folds that feeds it, when several columns share one."""
