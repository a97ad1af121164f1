"""Multi-head latent attention."""

import torch
from torch import Tensor, nn

from export.layers.basic import Branch, RMSNorm, merge, parameter
from export.step import Step
from quantize.groups import Fold, ScaleGroup


class LatentAttention(Branch):
    """Attention without positions, whose keys and values are linear maps of one short vector for each token.

    `compress` gives that vector and then a part of the key that all heads share. `to_keys` and `to_values` are
    (heads, size, rank). They are applied to the queries and the outputs instead, so the cache holds just one head.
    """

    def __init__(
        self, q: nn.Linear, compress: nn.Linear, out: nn.Linear, *, norm: RMSNorm, to_keys: Tensor, to_values: Tensor
    ) -> None:
        super().__init__()
        self.heads, self.own, self.rank = to_keys.shape
        self.shared = compress.out_features - self.rank
        self.project, self.norm, self.out = merge(q, compress), norm, out
        self.to_keys, self.to_values = parameter(to_keys), parameter(to_values)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        size = self.own + self.shared
        q, latent, shared_k = self.project(x).float().split([self.heads * size, self.rank, self.shared], 1)
        own_q, shared_q = (q * size**-0.5).unflatten(1, (-1, size)).transpose(0, 1).split([self.own, self.shared], 2)
        q = torch.cat([own_q @ self.to_keys, shared_q], 2).transpose(0, 1)
        k = torch.cat([self.norm(latent), shared_k], 1)[:, None]
        latents = step.attend(self, q, k, k)[..., : self.rank].float()
        return self.out((latents.transpose(0, 1) @ self.to_values.mT).transpose(0, 1).flatten(1))

    def readers(self) -> tuple[nn.Linear, ...]:
        return (self.project,)

    def scale_groups(self) -> list[ScaleGroup]:
        return [ScaleGroup((self.out,), (Fold(self.to_values.view(-1, self.rank)),))]
