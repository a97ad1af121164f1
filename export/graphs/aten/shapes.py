"""Operators that reshape, cut and join tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from export.graphs.aten.dtypes import cast, compute, operand
from export.graphs.lengths import TOKENS, holds_length, is_dynamic, length_error
from export.graphs.tracer import Spec, Tracer, lowers

_END = 2**31 - 1
_FARTHEST = TOKENS // 8
"""A place that lies further from both ends of a dynamic axis was computed from its length."""


@lowers("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(t: Tracer, x: Tensor, *_: Any) -> Any:
    return reshape(t, x, t.result.shape) if t.result.dtype == x.dtype else NotImplemented


def reshape(t: Tracer, x: Tensor, shape: Sequence[int]) -> Any:
    if (maker := t.maker(x)) and maker.op == "Reshape":
        x = t.traced[maker.inputs[0]]
    if tuple(shape) == x.shape:
        return x
    if 0 in shape:  # which ONNX reads as the input's size
        return NotImplemented
    if sum(map(is_dynamic, shape)) > 1:
        raise length_error("reshape")
    return t.emit("Reshape", x, [-1 if is_dynamic(size) else size for size in shape], like=Spec(shape, x.dtype))


@lowers("permute")
def _permute(t: Tracer, x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.ndim for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(t, x, t.result.shape)
    return t.emit("Transpose", x, like=t.result, perm=order)


@lowers("transpose")
def _transpose(t: Tracer, x: Tensor, first: int, second: int) -> Tensor:
    if x.ndim < 2:
        return x
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(t, x, order)


@lowers("t")
def _t(t: Tracer, x: Tensor) -> Tensor:
    return _transpose(t, x, 0, -1)


@lowers("expand")
def _expand(t: Tracer, x: Tensor, *_: Any, **__: Any) -> Tensor:
    like = t.result
    if like.shape == x.shape:
        return x
    before = [1] * (len(like.shape) - x.ndim) + list(x.shape)
    if all(old == new for old, new in zip(before, like.shape, strict=True) if is_dynamic(new)):
        return t.emit("Expand", x, [1 if is_dynamic(size) else size for size in like.shape], like=like)
    sizes = [
        _length(t, new) if is_dynamic(new) and new != old else torch.tensor([1 if new == old else new])
        for old, new in zip(before, like.shape, strict=True)
    ]
    return t.emit("Expand", x, torch.cat(sizes), like=like)


def _length(t: Tracer, size: int) -> Tensor:
    """The value (1,) of a dynamic size, from the first tensor that has as many rows."""
    if (source := next((x for x in t.traced.values() if x.shape[:1] == (size,)), None)) is None:
        raise length_error("expand")
    return t.emit("Shape", source, like=Spec((1,), torch.int64), end=1)


@lowers("repeat")
def _repeat(t: Tracer, x: Tensor, times: Sequence[int]) -> Tensor:
    like, x = t.result, reshape(t, x, [1] * (len(times) - x.ndim) + list(x.shape))
    return x if like.shape == x.shape else t.emit("Tile", x, times, like=like)


@lowers("slice")
def _slice(
    t: Tracer, x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    size = x.shape[axis]
    if not is_dynamic(size) and holds_length([start, end, step]):
        raise length_error("slice")
    if t.result.shape == x.shape:
        return x
    start, end, _ = slice(start, end).indices(size)
    if is_dynamic(size) and (step != 1 or any(_FARTHEST < bound < size - _FARTHEST for bound in (start, end))):
        raise length_error("slice")
    bounds = [_END if bound == size else bound - size if is_dynamic(bound) else bound for bound in (start, end)]
    return t.emit("Slice", x, bounds[:1], bounds[1:], [axis % x.ndim], [step], like=t.result)


@lowers("select")
def _select(t: Tracer, x: Tensor, axis: int, index: int) -> Tensor:
    return x.narrow(axis, index, 1).squeeze(axis)


@lowers("split", "split_with_sizes", infer=False)
def _split(t: Tracer, x: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    length, axis = x.shape[axis], axis % x.ndim
    if is_dynamic(length):
        raise length_error("split or chunk")
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    if len(sizes) == 1:
        return [x]
    if (maker := t.maker(x)) and maker.op == "Concat" and maker.attributes["axis"] == axis:
        joined = [t.traced[name] for name in maker.inputs if name in t.traced]
        if [part.shape[axis] for part in joined] == list(sizes):
            return joined
    like = [Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in sizes]
    if axis == 1 and x.ndim == 3 and is_dynamic(len(x)):
        # The CPU's fused kernels take (1, tokens, channels). Splitting in that shape cancels the reshapes around them.
        parts = x.flatten(1)[None].split([size * x.shape[2] for size in sizes], 2)
        return [part.reshape(wanted.shape) for part, wanted in zip(parts, like, strict=True)]
    return t.emit("Split", x, sizes, like=like, axis=axis)


@lowers("unbind", infer=False)
def _unbind(t: Tracer, x: Tensor, axis: int = 0) -> list[Tensor]:
    if is_dynamic(x.shape[axis]):
        raise length_error("unbind or loop")
    return [part.squeeze(axis) for part in x.split(1, axis)]


@lowers("cat")
def _cat(t: Tracer, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    like = t.result
    parts = [cast(t, part, like.dtype) for part in parts if part.numel()]
    return parts[0] if len(parts) == 1 else t.emit("Concat", *parts, like=like, axis=axis % len(like.shape))


@lowers("stack")
def _stack(t: Tracer, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


@lowers("constant_pad_nd")
def _pad(t: Tracer, x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    like, padding = t.result, [*padding, *[0] * (2 * x.ndim - len(padding))]
    if not any(padding):
        return x
    x, fill = operand(t, x, like.dtype), operand(t, value, like.dtype)
    return compute(t, "Pad", x, padding[-2::-2] + padding[::-2], fill, like=like)
