"""The two ends of a model, and the layer that drafts one token further."""

import torch
from torch import Tensor, nn

from export.layers.basic import RMSNorm, parameter
from export.step import Step
from quantize.groups import Fold, ScaleGroup


class Head(nn.Module):
    """The vectors around the embedding and the output table: all that changes when AWQ scales the table's columns."""

    tied = False

    def __init__(self, norm: RMSNorm, embedding_scale: float = 1.0, draft_norm: RMSNorm | None = None) -> None:
        super().__init__()
        self.norm, self.draft_norm = norm, draft_norm
        self.embedding_scale = parameter(torch.full_like(norm.weight, embedding_scale))
        self.restore = parameter(torch.ones_like(norm.weight)) if draft_norm else None
        """Undoes AWQ's scale on the output of either norm, for the draft layer to read."""

    @property
    def norms(self) -> list[RMSNorm]:
        """Those whose output the table reads."""
        return [norm for norm in (self.norm, self.draft_norm) if norm is not None]

    def unscaled(self, x: Tensor) -> Tensor:
        """The model's final hidden state, from the last layer's output."""
        return self.norm(x) * self.restore

    def folds(self) -> tuple[Fold, ...]:
        """None with a norm of another kind, which has no known place for a scale."""
        if not all(isinstance(norm, RMSNorm) for norm in self.norms):
            return ()
        folds = self.norm.folds() + (Fold(self.embedding_scale),) * self.tied
        if self.draft_norm is not None and self.restore is not None:
            folds += (*self.draft_norm.folds(), Fold(self.restore, -1))
        return folds


class Draft(nn.Module):
    """Multi-token prediction: from the hidden state at t and the embedding of token t + 1, towards token t + 2."""

    def __init__(self, embedding_norm: RMSNorm, hidden_norm: RMSNorm, join: nn.Linear, block: nn.Module) -> None:
        super().__init__()
        self.norm = RMSNorm(torch.stack([embedding_norm.weight, hidden_norm.weight]), hidden_norm.eps)
        self.join, self.block = join, block

    def forward(self, hidden: Tensor, embedded: Tensor, step: Step) -> Tensor:
        both = self.norm(torch.stack([embedded, hidden], 1))
        return self.block(self.join(both.flatten(1)).float(), step)

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.join,), self.norm.folds())]
