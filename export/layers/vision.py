"""A vision tower. Its stream is (tokens, patches of a token, width): the patches that it merges in the end."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.layers.basic import scaled


class PatchEmbedding(nn.Module):
    """`grid` (places, width) is a square of learned positions, which is stretched over the picture."""

    def __init__(self, project: nn.Linear, grid: nn.Linear) -> None:
        super().__init__()
        self.project, self.grid, self.side = project, grid, math.isqrt(grid.in_features)

    def forward(self, pixels: Tensor, shares: Tensor) -> Tensor:
        """`shares` says how far down and across each patch lies, from 0 to 1."""
        lines = torch.arange(self.side, dtype=torch.float32, device=shares.device)
        down, across = (
            (1 - (share * (self.side - 1) - lines).abs()).relu() for share in shares.flatten(0, 1).split(1, 1)
        )
        bilinear = (down[:, :, None] * across[:, None]).flatten(1)
        return self.project(pixels).float() + self.grid(bilinear).float().unflatten(0, (-1, pixels.shape[1]))


class VisionBlock(nn.Module):
    """Attention over the whole picture and an MLP, in two steps, so that each can take some patches at a time.

    Half of each head's rotated pairs turn with a patch's row, and half with its column.
    """

    def __init__(
        self,
        norms: tuple[nn.LayerNorm, nn.LayerNorm],
        q: nn.Linear,
        kv: nn.Linear,
        out: nn.Linear,
        up: nn.Linear,
        down: nn.Linear,
        *,
        heads: int,
        theta: float,
        activation: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self.heads, self.head_size, self.activation = heads, q.out_features // heads, activation
        self.attention_norm, self.mlp_norm = norms
        self.q, self.kv, self.out, self.up, self.down = scaled(q, self.head_size**-0.5), kv, out, up, down
        pairs = self.head_size // 4
        self.frequencies = (theta ** -(torch.arange(pairs) / pairs)).repeat(2)
        self.axes = torch.eye(2).repeat_interleave(pairs, 1)

    def project(self, stream: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values, (patches, heads, size)."""
        k, v = self._heads(self.kv, stream).split(self.heads, 1)
        return self._rotated(k, places), v

    def forward(self, stream: Tensor, places: Tensor, keys: Tensor, values: Tensor, absent: Tensor) -> Tensor:
        """The caches are (1, heads, patches, size), and `absent` is true for their rows that are padding."""
        attended = ops.attend_all(self._rotated(self._heads(self.q, stream), places), keys, values, absent)
        stream = stream + self.out(attended.reshape(-1, *stream.shape[1:]))
        return stream + self.down(self.activation(self.up(self.mlp_norm(stream))))

    def _heads(self, projection: nn.Linear, stream: Tensor) -> Tensor:
        return projection(self.attention_norm(stream)).float().flatten(0, 1).unflatten(1, (-1, self.head_size))

    def _rotated(self, x: Tensor, places: Tensor) -> Tensor:
        return ops.rotate(x, *ops.rotation(places.flatten(0, 1) @ self.axes.to(places.device), self.frequencies))


class Merger(nn.Module):
    """Makes an embedding of each token's patches."""

    def __init__(self, norm: nn.LayerNorm, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.norm, self.up, self.down = norm, up, down

    def forward(self, stream: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm(stream).flatten(1)))).float()
