"""Lowerings of the custom operators to ONNX Runtime's fused kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from export import ops
from export.graphs.builder import Branch
from export.graphs.tracer import TOKENS, Spec, Tracer, is_dynamic, lowers
from export.ops.scan import CHUNK
from runtime.bundle import VERIFY_WIDTH
from runtime.errors import DeltaportError


@lowers("deltaport::rms_norm", infer=False)
def _rms_norm(t: Tracer, x: Tensor, weight: Tensor, eps: float) -> Any:
    if "rms_norm" not in t.target.fused:
        return NotImplemented
    if weight.ndim > 1 and not t.target.static:  # the CPU kernel is slow with a weight for each head
        return ops.rms_norm(x, torch.ones(x.shape[-1]), eps) * weight
    x = x.float()
    return t.emit("SimplifiedLayerNormalization", x, weight, like=x, axis=-1, epsilon=eps, stash_type=1)


@lowers("rms_norm", infer=False)
def _torch_rms_norm(
    t: Tracer, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    weight = torch.ones(shape) if weight is None else weight
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return ops.rms_norm(x.flatten(-len(shape)), weight.flatten(), eps).reshape(x.shape)


@lowers("deltaport::rotate", infer=False)
def _rotate(t: Tracer, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if "rotate" not in t.target.fused:
        return NotImplemented
    flat = x.flatten(1)[None]
    options = {"num_heads": x.shape[1], "rotary_embedding_dim": 2 * cos.shape[1]}
    return t.emit("com.microsoft::RotaryEmbedding", flat, [0], cos, sin, like=flat, **options).reshape(x.shape)


@lowers("deltaport::attend", infer=False)
def _attend(
    t: Tracer, q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, _: Tensor
) -> Any:
    if "attend" not in t.target.fused:
        return NotImplemented
    if q.shape[2] % 8:
        raise DeltaportError(f"attention heads must have a multiple of 8 channels, not {q.shape[2]}")
    flat, last = [x.to(keys.dtype).flatten(1)[None] for x in (q, k, v)], positions[-1:]
    output, keys, values = t.emit(
        "com.microsoft::GroupQueryAttention",
        *(*flat, keys, values, last, (last + 1).reshape(())),
        like=[flat[0], keys, values],
        num_heads=q.shape[1],
        kv_num_heads=k.shape[1],
        scale=1.0,
    )
    return output.reshape(q.shape), keys, values


@lowers("deltaport::scan", infer=False)
def _scan(t: Tracer, *arguments: Any) -> Any:
    *rows, state, _, delta = arguments
    if not is_dynamic(len(rows[0])):
        return NotImplemented
    if "scan" not in t.target.fused:
        return _by_length(t, partial(ops.scan, state=state, count=None, delta=delta), rows, [1, VERIFY_WIDTH, CHUNK])
    q, k, v, g, beta = rows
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


def _by_length(
    t: Tracer, scan: Callable[..., tuple[Tensor, Tensor]], rows: Sequence[Tensor], sizes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Runs a scan of fixed length, at the smallest of `sizes` that holds the rows."""
    length = t.emit("Shape", rows[0], like=Spec((1,), torch.int64), end=1)

    def padded(size: int) -> tuple[Tensor, Tensor]:
        if size == 1:
            return scan(*(t.emit("Identity", x, like=Spec((1, *x.shape[1:]), x.dtype)) for x in rows))
        output, state = scan(*(F.pad(x, (0, 0, 0, 0, 0, size))[:size] for x in rows))
        return first_rows(t, output, length), state

    if len(sizes) == 1:
        return padded(sizes[0])
    with t.builder.branch() as nodes:
        short = Branch(nodes, [t.name(x) for x in padded(sizes[0])])
    with t.builder.branch() as nodes:
        results = _by_length(t, scan, rows, sizes[1:])
        long = Branch(nodes, [t.name(x) for x in results])
    return tuple(t.emit("If", length <= sizes[0], like=list(results), then_branch=short, else_branch=long))
