"""The gated delta scan, in three forms: a token loop, one token, and loop-free chunks.

Each value head keeps a matrix S of shape (dk, dv). For each token:

    S = exp(g) S;   u = beta (v - delta S^T k);   S = S + k u^T;   o = S^T q

q, k: (tokens, key_heads, dk)    v: (tokens, heads, dv)    beta: (tokens, heads, 1)    state: (heads, dk, dv)
g: (tokens, heads, 1), or (tokens, heads, dk) for a decay per key channel.
Head j reads key head j // (heads / key_heads).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.ops.library import custom_op

CHUNK = 64


def scan_loop(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """The specification."""
    outputs = []
    for token in zip(q, k, v, g, beta, strict=True):
        output, state = _scan_token(*token, state=state, delta=delta)
        outputs.append(output)
    return torch.cat(outputs), state


@custom_op
def scan(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, count: Tensor | None, delta: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs (tokens, heads, dv), and the state after `count` tokens, or after all of them."""
    tokens = len(q)
    if tokens == 1 and count is None:
        return _scan_token(q, k, v, g, beta, state=state, delta=delta)
    size = min(CHUNK, 1 << (tokens - 1).bit_length())
    rows = [q, k, v, g, beta]
    if padding := -tokens % size:  # with g = 0 and beta = 0, a token leaves the state alone
        rows = [torch.cat([x, x.new_zeros(padding, *x.shape[1:])]) for x in rows]
    output, state = scan_chunks(*rows, state=state, count=count, delta=delta, size=size)
    return output[:tokens], state


@custom_op
def delta_gates(x: Tensor, weight: Tensor, bias: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet's g and beta. Each has half the rows of `weight` and `bias`, and beta's bias must be zero."""
    a, b = F.linear(x, weight, bias)[..., None].chunk(2, 1)
    return F.softplus(a) * rate, b.sigmoid()


def _scan_token(*token: Tensor, state: Tensor, delta: bool) -> tuple[Tensor, Tensor]:
    (heads, dk, dv), key_heads = state.shape, token[0].shape[-2]
    q, k, v, g, beta = (x.reshape(key_heads, -1, 1, x.shape[-1]) for x in token)
    state = state.view(key_heads, -1, dk, dv) * g.exp().mT
    u = beta * (_minus_product(v, k, state) if delta else v)
    state = k.mT @ u + state
    return (q @ state).view(1, heads, dv), state.view(heads, dk, dv)


def scan_chunks(
    *rows: Tensor, state: Tensor, count: Tensor | None, delta: bool, size: int, unseen: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With G the running sum of g in a chunk, and D[i, j] = exp(G[i] - G[j]) for j <= i:

    U = (I + strictly_lower(beta K K^T * D))^-1 beta (V - exp(G) K S)
    O = exp(G) Q S + (Q K^T * D) U
    S = exp(G[-1]) S + (exp(G[-1] - G) K)^T U

    The last is affine in S. So the states at which the chunks start take one product each, and the rest is one batch.

    A single chunk with a decay for each head may be a tree. Then `unseen[i, j]` is false for i and its ancestors.
    """
    heads = len(state)
    # (heads, chunks, size, channels). With a first axis of 1, DirectML would dispatch each head's product alone.
    q, k, v, g, beta = (_by_chunk(x, heads, size) for x in rows)
    G = g.cumsum(2) if unseen is None else F.linear(g.view(heads, size), torch.where(unseen, 0.0, 1.0)).view(g.shape)
    reads = _decayed_products(q, k, G, unseen)
    corrections = _unit_lower_inverse(beta * _decayed_products(k, k, G, unseen)) * beta.mT if delta else beta
    decayed_q, decayed_k = q * G.exp(), k * G.exp()
    if count is not None:  # only the state depends on `count`, so a rejected draft is undone without the outputs
        real = (torch.arange(len(rows[0]), dtype=torch.int32, device=g.device) < count).float().view(1, -1, size, 1)
        G, k = (g * real).cumsum(2), k * real
    kept, written_k = G[:, :, -1:].exp().mT, k * (G[:, :, -1:] - G).exp()

    starts = [state[:, None]]
    if G.shape[1] > 1:
        writes = written_k.mT @ corrections if delta else (written_k * corrections).mT
        A, B = kept * torch.eye(k.shape[3], device=k.device), writes @ v
        A = _minus_product(A, writes, decayed_k) if delta else A
        for a, b in list(zip(A.split(1, 1), B.split(1, 1), strict=True))[:-1]:
            starts.append(a @ starts[-1] + b)
    S = torch.cat(starts, 1)
    u = corrections @ _minus_product(v, decayed_k, S) if delta else corrections * v
    state = kept[:, -1:] * starts[-1] + written_k[:, -1:].mT @ u[:, -1:]
    return (decayed_q @ S + reads @ u).flatten(1, 2).transpose(0, 1), state.squeeze(1)


def _minus_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """x - a b, in the spelling that DirectML runs as one dispatch."""
    return (a @ b) * -1.0 + x


def _by_chunk(x: Tensor, heads: int, size: int) -> Tensor:
    tokens, groups, channels = x.shape
    repeated = x[:, :, None].expand(tokens, groups, heads // groups, channels)
    return repeated.flatten(1, 2).transpose(0, 1).reshape(heads, -1, size, channels)


def _corners(size: int, device: torch.device) -> list[tuple[int, Tensor]]:
    """For s = 1, 2, 4, ...: a mask of the lower-left s-by-s corner of each diagonal block of size 2s."""
    i = torch.arange(size, device=device)
    sides = [1 << level for level in range(size.bit_length() - 1)] or [1]
    return [(s, ((i[:, None] // s == i // s + 1) & (i // s % 2 == 0)).float()) for s in sides]


def _unit_lower_inverse(a: Tensor) -> Tensor:
    """(I + strictly_lower(a))^-1, by doubling blocks.

    The shorter (I - A)(I + A^2)(I + A^4)... loses all precision on equal keys, which a repeated token gives.
    """
    (_, pairs), *larger = _corners(a.shape[-1], a.device)
    inverse = torch.eye(a.shape[-1], device=a.device) - a * pairs
    for _, corner in larger:
        inverse = _minus_product(inverse, inverse @ (a * corner), inverse)
    return inverse


def _decayed_products(x: Tensor, k: Tensor, G: Tensor, unseen: Tensor | None) -> Tensor:
    """Entry (i, j) is the sum over channels of x[i] k[j] exp(G[i] - G[j]) for j <= i. No exponent is ever positive."""
    size = G.shape[2]
    if G.shape[3] == 1:
        future = torch.full((size, size), -torch.inf, device=G.device).triu(1)
        future = future if unseen is None else torch.where(unseen, -torch.inf, 0.0)
        return x @ k.mT * (G - G.mT + future).exp()
    # A decay per channel must enter before the sum. Within a corner, all i lie after a pivot and all j before it,
    # so exp(G[i] - G[j]) splits there into two factors that cannot overflow.
    products = x @ k.mT * torch.eye(size, device=G.device)
    for side, corner in _corners(size, G.device):
        pivots = torch.arange(size, dtype=torch.int32, device=G.device) // (2 * side) * (2 * side) + side - 1
        decay = (-(G - G.index_select(2, pivots)).abs()).exp()
        products = products + (x * decay) @ (k * decay).mT * corner
    return products
