"""Lowerings of the custom operators to the fused kernels that several providers have."""

import torch
from torch import Tensor

from export.graphs.lengths import TOKENS
from export.graphs.tracer import Spec, Tracer
from runtime.errors import DeltaportError


def rms_norm(t: Tracer, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In the type of `weight`."""
    x = x.to(weight.dtype)
    return t.emit("SimplifiedLayerNormalization", x, weight, like=x, axis=-1, epsilon=eps, stash_type=1)


def rotate(t: Tracer, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    flat = x.flatten(1)[None]
    options = {"num_heads": x.shape[1], "rotary_embedding_dim": 2 * cos.shape[1]}
    return t.emit("com.microsoft::RotaryEmbedding", flat, [0], cos, sin, like=flat, **options).reshape(x.shape)


def attend(
    t: Tracer, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, places: Tensor, _: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if q.shape[2] % 8:
        raise DeltaportError(f"attention heads must have a multiple of 8 channels, not {q.shape[2]}")
    flat, last = [x.to(keys.dtype).flatten(1)[None] for x in (q, k, v)], places[-1:]
    output, keys, values = t.emit(
        "com.microsoft::GroupQueryAttention",
        *(*flat, keys, values, last, (last + 1).reshape(())),
        like=[flat[0], keys, values],
        num_heads=q.shape[1],
        kv_num_heads=k.shape[1],
        scale=1.0,
    )
    return output.reshape(q.shape), keys, values


def scan(
    t: Tracer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    count: Tensor | None,
    delta: bool,
) -> tuple[Tensor, Tensor]:
    """With a `count`, the outputs after that many tokens are meaningless."""
    if count is not None:  # with g = 0 and beta = 0, a token leaves the state alone
        real = (torch.arange(len(q), dtype=torch.int32) < count).float().view(-1, 1, 1)
        g, beta = g * real, beta * real
    if not delta:
        v = v * beta
    q3, k3, v3, g3, beta3 = (x.float().flatten(1)[None] for x in (q, k, v, g, beta))
    output, after = t.emit(
        "com.microsoft::LinearAttention",
        *(q3, k3, v3, state[None], g3, *[beta3] * delta),
        like=[v3, Spec((1, *state.shape), state.dtype)],
        q_num_heads=q.shape[1],
        kv_num_heads=v.shape[1],
        update_rule="gated_delta" if delta else "gated",
        scale=1.0,
    )
    return output.reshape(v.shape), after.reshape(state.shape)


def first_rows(t: Tracer, x: Tensor, count: Tensor) -> Tensor:
    """x[:count], for a `count` of shape (1,) that is known only at run time."""
    return t.emit("Slice", x, [0], count.long(), [0], like=Spec((TOKENS, *x.shape[1:]), x.dtype))
