"""Qwen3.5-0.8B's shape in plain PyTorch, with random weights, for plain_export.py."""

from typing import NamedTuple

import torch
from plain_export import CHUNK, CONTEXT, HIDDEN, INPUTS, ROTARY_PAIRS, VOCABULARY
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

INNER, BLOCK = 3584, 32
QUERY_HEADS, KV_HEADS, HEAD = 8, 2, 256
DELTA_HEADS, DELTA_HEAD = 16, 128


class Step(NamedTuple):
    """What all layers share in a call of T tokens."""

    cos: Tensor
    sin: Tensor
    valid: Tensor
    """(T, 1): 0 for padding."""
    last: Tensor
    """(1, T): selects the token whose logits are wanted."""
    window: Tensor
    """(3, T + 3): selects the convolution's next state."""
    mask: Tensor
    write: Tensor
    """(context, T): puts each token at its place in a cache."""
    keep: Tensor
    """(context, 1): 0 at those places."""


def rms(x: Tensor, weight: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6) * weight


def unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def random(*shape: int, mean: float = 1.0, spread: float = 0.1) -> nn.Parameter:
    return nn.Parameter(mean + spread * torch.randn(shape))


def rotate(x: Tensor, step: Step) -> Tensor:
    """From (T, heads, size) to (heads, T, size)."""
    first, second, rest = slice(ROTARY_PAIRS), slice(ROTARY_PAIRS, 2 * ROTARY_PAIRS), slice(2 * ROTARY_PAIRS, None)
    parts = [
        x[..., first] * step.cos - x[..., second] * step.sin,
        x[..., second] * step.cos + x[..., first] * step.sin,
        x[..., rest],
    ]
    return torch.cat(parts, -1).transpose(0, 1)


def inverse(a: Tensor) -> Tensor:
    """Of the identity plus the strictly lower triangle of `a`, by diagonal blocks that double in size."""
    index = torch.arange(CHUNK)

    def corners(size: int) -> Tensor:
        same_block = index[:, None] // (2 * size) == index // (2 * size)
        return (same_block & (index[:, None] // size > index // size)).float()

    x = torch.eye(CHUNK) - a * corners(1)
    for size in (2, 4, 8, 16, 32):
        x = x - x @ (a * corners(size)) @ x
    return x


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        nibbles = torch.randint(1, 16, (2, outputs, inputs // BLOCK, BLOCK // 2), dtype=torch.uint8)
        self.register_buffer("codes", nibbles[0] * 16 + nibbles[1])
        self.register_buffer("scales", ((1 + torch.rand(outputs * inputs // BLOCK)) * 0.1 * inputs**-0.5).half())
        self.attributes = {"K": inputs, "N": outputs, "bits": 4, "block_size": BLOCK}

    def forward(self, x: Tensor) -> Tensor:
        inputs, shape = (x.half(), self.codes, self.scales), (x.shape[0], self.attributes["N"])
        return torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits", inputs, self.attributes, dtype=torch.float16, shape=shape, version=1
        ).float()


class Attention(nn.Module):
    state_shapes = ((KV_HEADS, CONTEXT, HEAD),) * 2

    def __init__(self) -> None:
        super().__init__()
        self.q, self.out = Linear(HIDDEN, 2 * QUERY_HEADS * HEAD), Linear(QUERY_HEADS * HEAD, HIDDEN)
        self.k, self.v = Linear(HIDDEN, KV_HEADS * HEAD), Linear(HIDDEN, KV_HEADS * HEAD)
        self.q_norm, self.k_norm = random(HEAD), random(HEAD)

    def forward(self, x: Tensor, step: Step, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = x.shape[0]
        gated = self.q(x).view(tokens, QUERY_HEADS, 2 * HEAD)
        q = rotate(rms(gated[..., :HEAD], self.q_norm), step)
        k = rotate(rms(self.k(x).view(tokens, KV_HEADS, HEAD), self.k_norm), step)
        keys = keys * step.keep + step.write @ k
        values = values * step.keep + step.write @ self.v(x).view(tokens, KV_HEADS, HEAD).transpose(0, 1)
        scores = q.reshape(KV_HEADS, -1, tokens, HEAD) @ keys[:, None].mT * HEAD**-0.5 + step.mask
        y = scores.softmax(-1) @ values[:, None]
        y = y.reshape(QUERY_HEADS, tokens, HEAD).transpose(0, 1) * gated[..., HEAD:].sigmoid()
        return self.out(y.reshape(tokens, -1)), keys, values


class DeltaNet(nn.Module):
    state_shapes = ((3, 3 * DELTA_HEADS * DELTA_HEAD), (DELTA_HEADS, DELTA_HEAD, DELTA_HEAD))

    def __init__(self) -> None:
        super().__init__()
        width = DELTA_HEADS * DELTA_HEAD
        self.qkv, self.z, self.out = Linear(HIDDEN, 3 * width), Linear(HIDDEN, width), Linear(width, HIDDEN)
        self.conv, self.norm = random(4, 3 * width, mean=0.3), random(DELTA_HEAD)
        self.bias, self.rate = random(DELTA_HEADS), random(DELTA_HEADS, mean=-0.1, spread=0.01)
        self.a, self.b = (random(HIDDEN, DELTA_HEADS, mean=0, spread=0.02) for _ in range(2))

    def forward(self, x: Tensor, step: Step, window: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = x.shape[0]
        history = torch.cat([window, self.qkv(x)])
        window = step.window @ history
        mixed = silu(sum(history[tap : tap + tokens] * self.conv[tap] for tap in range(4)))
        mixed = mixed.view(tokens, 3 * DELTA_HEADS, DELTA_HEAD).transpose(0, 1)
        q = unit(mixed[:DELTA_HEADS]) * DELTA_HEAD**-0.5
        k, v = unit(mixed[DELTA_HEADS : 2 * DELTA_HEADS]), mixed[2 * DELTA_HEADS :]
        g = (self.rate * softplus(x @ self.a + self.bias) * step.valid).T[..., None]
        beta = ((x @ self.b).sigmoid() * step.valid).T[..., None]
        if tokens == 1:
            state = state * g.exp()
            state = state + k.mT * (beta * (v - k @ state))
            y = q @ state
        else:
            causal = torch.ones(tokens, tokens).tril()
            g = causal @ g
            decay = ((g - g.mT) * causal).exp() * causal
            u = inverse(beta * (k @ k.mT) * decay) @ (beta * (v - g.exp() * (k @ state)))
            y = g.exp() * (q @ state) + (q @ k.mT * decay) @ u
            state = state * g[:, -1:].exp() + (k * (g[:, -1:] - g).exp()).mT @ u
        y = rms(y.transpose(0, 1), self.norm) * silu(self.z(x)).view(tokens, DELTA_HEADS, DELTA_HEAD)
        return self.out(y.reshape(tokens, -1)), window, state


class Layer(nn.Module):
    def __init__(self, mixer: Attention | DeltaNet) -> None:
        super().__init__()
        self.mixer, self.mixer_norm, self.mlp_norm = mixer, random(HIDDEN), random(HIDDEN)
        self.gate, self.up, self.down = Linear(HIDDEN, INNER), Linear(HIDDEN, INNER), Linear(INNER, HIDDEN)

    def forward(self, x: Tensor, step: Step, *states: Tensor) -> tuple[Tensor, ...]:
        mixed, *states = self.mixer(rms(x, self.mixer_norm), step, *states)
        x = x + mixed
        normed = rms(x, self.mlp_norm)
        return x + self.down(silu(self.gate(normed)) * self.up(normed)), *states


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(Attention() if index % 4 == 3 else DeltaNet()) for index in range(layers))
        self.norm, self.head = random(HIDDEN), Linear(HIDDEN, VOCABULARY)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """From INPUTS and two states for each layer, the logits and the next states."""
        x, step, states = inputs[0], Step(*inputs[1 : len(INPUTS)]), inputs[len(INPUTS) :]
        updated = []
        for index, layer in enumerate(self.layers):
            x, *pair = layer(x, step, *states[2 * index : 2 * index + 2])
            updated += pair
        return self.head(rms(step.last @ x, self.norm)), *updated
