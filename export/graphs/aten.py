"""Lowerings of PyTorch's own operators. Those not listed are traced through their decomposition.

A lowering that lacks a parameter for an argument, or that returns NotImplemented, leaves the call to it as well.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from onnx import helper
from torch import Tensor

from export import ops
from export.graphs.lengths import TOKENS, holds_length, is_dynamic, length_error
from export.graphs.tracer import Spec, Tracer, lowers, numpy_dtype

_END = 2**31 - 1
_FARTHEST = TOKENS // 8
"""A place that lies further from both ends of a dynamic axis was computed from its length."""
_HALF = torch.finfo(torch.float16)


def cast(t: Tracer, x: Tensor | float, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        x = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
    if x.dtype == dtype or not x.is_meta:
        return x.to(dtype) if x.dtype != dtype else x
    if dtype == torch.bool and not x.is_floating_point() and (maker := t.maker(x)) and maker.op == "Cast":
        return (x == 0) == 0  # ONNX Runtime 1.24 would merge the two casts, and keep 0.5 from becoming 0
    return t.emit("Cast", x, like=Spec(x.shape, dtype), to=helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)))


def _working(dtype: torch.dtype) -> torch.dtype:
    """The type in which ONNX Runtime can do the arithmetic of `dtype`."""
    return torch.int32 if dtype in (torch.bool, torch.uint8) else dtype


def _operand(t: Tracer, x: Tensor | float, dtype: torch.dtype) -> Tensor:
    """`x` with the value that it has in `dtype`, in the working type."""
    return cast(t, cast(t, x, dtype), _working(dtype))


def _compute(t: Tracer, op: str, *inputs: Any, like: Spec, **attributes: Any) -> Tensor:
    """Adds a node in the working type, and gives its result that of `like`."""
    return cast(t, t.emit(op, *inputs, like=Spec(like.shape, _working(like.dtype)), **attributes), like.dtype)


@lowers("to", "_to_copy", "type_as", "clone", "contiguous", "detach", "detach_", "alias")
def _convert(t: Tracer, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return cast(t, x, t.result.dtype)


# Elementwise


def _elementwise(op: str, t: Tracer, x: Tensor | float, y: Tensor | float | None = None) -> Tensor:
    like, operands = t.result, [x] if y is None else [x, y]
    if like.dtype == torch.float16 and any(map(_exceeds_half, operands)):
        return t.emit(op, *(cast(t, x, torch.float32) for x in operands), like=Spec(like.shape, torch.float32)).half()
    return _compute(t, op, *(_operand(t, x, like.dtype) for x in operands), like=like)


def _exceeds_half(x: Tensor | float) -> bool:
    """PyTorch applies a number to a float16 tensor without rounding it first."""
    return not isinstance(x, Tensor) and (0 < abs(x) < _HALF.tiny or _HALF.max < abs(x) < math.inf)


def _rounding(op: str, t: Tracer, x: Tensor) -> Tensor:
    return t.emit(op, x, like=x) if x.is_floating_point() else x


def _compare(op: str, t: Tracer, x: Tensor, y: Tensor | float) -> Tensor:
    like, dtype = t.result, torch.result_type(x, y)
    return t.emit(op, _operand(t, x, dtype), _operand(t, y, dtype), like=like)


for _op in ("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Exp", "Log", "Sqrt", "Reciprocal"):
    lowers(_op.lower())(partial(_elementwise, _op))
for _op in ("Sin", "Cos", "Tanh", "Sigmoid", "Erf"):
    lowers(_op.lower())(partial(_elementwise, _op))
for _op in ("Floor", "Round"):
    lowers(_op.lower())(partial(_rounding, _op))
for _name, _op in {"maximum": "Max", "minimum": "Min", "matmul": "MatMul", "mm": "MatMul", "bmm": "MatMul"}.items():
    lowers(_name)(partial(_elementwise, _op))
for _name, _op in {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}.items():
    lowers(_name)(partial(_compare, _op))


@lowers("rsub")
def _rsub(t: Tracer, x: Tensor, y: Tensor | float) -> Tensor:
    return _elementwise("Sub", t, y, x)


@lowers("pow")
def _pow(t: Tracer, x: Any, y: Any) -> Any:
    """ONNX Runtime takes powers of integers in floating point, which rounds and overflows differently."""
    if (dtype := t.result.dtype).is_floating_point:
        return _elementwise("Pow", t, x, y)
    return reduce(torch.mul, [cast(t, x, dtype)] * y) if isinstance(y, int) and y > 0 else NotImplemented


@lowers("rsqrt")
def _rsqrt(t: Tracer, x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@lowers("square")
def _square(t: Tracer, x: Tensor) -> Tensor:
    return _elementwise("Mul", t, x, x)


@lowers("relu")
def _relu(t: Tracer, x: Tensor) -> Tensor:
    return t.emit("Relu", x, like=x) if x.is_floating_point() else _elementwise("Max", t, x, 0)


@lowers("silu")
def _silu(t: Tracer, x: Tensor) -> Tensor:
    return t.emit("com.microsoft::QuickGelu", x, like=x, alpha=1.0)


@lowers("gelu")
def _gelu(t: Tracer, x: Tensor, approximate: str = "none") -> Tensor:
    return t.emit("com.microsoft::FastGelu" if approximate == "tanh" else "com.microsoft::Gelu", x, like=x)


@lowers("softplus")
def _softplus(t: Tracer, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    y = t.emit("Softplus", x, like=x) if beta == 1 else t.emit("Softplus", x * beta, like=x) / beta
    return y if threshold >= 20 else torch.where(x * beta > threshold, x, y)  # from 20 on, the two are equal


@lowers("clamp")
def _clamp(t: Tracer, x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    like = t.result
    x, bounds = cast(t, x, like.dtype), [None if each is None else cast(t, each, like.dtype) for each in (low, high)]
    # `Clip` takes only single numbers, and would make an infinity finite on a side that has none.
    numbers = all(not x.is_floating_point() if bound is None else bound.ndim == 0 for bound in bounds)
    if numbers and like.dtype == _working(like.dtype):
        return t.emit("Clip", x, *bounds, like=like)
    for limit, bound in zip((torch.maximum, torch.minimum), bounds, strict=True):
        x = x if bound is None else limit(x, bound)
    return x


@lowers("clamp_min")
def _clamp_min(t: Tracer, x: Tensor, low: Tensor | float) -> Tensor:
    return _clamp(t, x, low)


@lowers("where")
def _where(t: Tracer, condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    like = t.result
    return _compute(t, "Where", condition.bool(), _operand(t, x, like.dtype), _operand(t, y, like.dtype), like=like)


@lowers("masked_fill")
def _masked_fill(t: Tracer, x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return _where(t, mask, value, x)


# Shapes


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
    x, fill = _operand(t, x, like.dtype), _operand(t, value, like.dtype)
    return _compute(t, "Pad", x, padding[-2::-2] + padding[::-2], fill, like=like)


# Indexing


@lowers("index_select")
def _index_select(t: Tracer, x: Tensor, axis: int, indices: Tensor) -> Any:
    like = t.result
    return t.emit("Gather", x, indices.flatten(), like=like, axis=axis % x.ndim) if x.ndim else NotImplemented


@lowers("embedding")
def _embedding(t: Tracer, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return t.emit("Gather", table, ids, like=t.result)


@lowers("gather")
def _gather(t: Tracer, x: Tensor, axis: int, indices: Tensor) -> Any:
    return t.emit("GatherElements", x, indices, like=t.result, axis=axis % x.ndim) if x.ndim else NotImplemented


@lowers("scatter")
def _scatter(t: Tracer, x: Tensor, axis: int, indices: Tensor, updates: Tensor | float) -> Any:
    if not x.ndim or not isinstance(updates, Tensor) or updates.shape != indices.shape:
        return NotImplemented
    return t.emit("ScatterElements", x, indices, cast(t, updates, x.dtype), like=x, axis=axis % x.ndim)


@lowers("topk")
def _topk(t: Tracer, x: Tensor, k: int, axis: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    if not x.ndim or x.dtype != _working(x.dtype):
        return NotImplemented
    return tuple(t.emit("TopK", x, [k], like=t.result, axis=axis % x.ndim, largest=int(largest)))


# Reductions


def _reduce(
    op: str, t: Tracer, x: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    like = t.result
    if not x.ndim:
        return cast(t, x, like.dtype)
    x, axes = _operand(t, x, like.dtype), [axis % x.ndim for axis in axes or range(x.ndim)]
    if op == "ReduceSum":
        return _compute(t, op, x, axes, like=like, keepdims=int(keepdim))
    return _compute(t, op, x, like=like, axes=axes, keepdims=int(keepdim))


for _name, _op in {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}.items():
    lowers(_name)(partial(_reduce, _op))


@lowers("argmax")
def _argmax(t: Tracer, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    like = t.result
    if axis is None or not x.ndim:
        return x.flatten().argmax(0).reshape(like.shape)
    return t.emit("ArgMax", _operand(t, x, x.dtype), like=like, axis=axis % x.ndim, keepdims=int(keepdim))


@lowers("cumsum")
def _cumsum(t: Tracer, x: Tensor, axis: int, *, dtype: object = None) -> Tensor:
    like = t.result
    if not x.ndim:
        return cast(t, x, like.dtype)
    return _compute(t, "CumSum", _operand(t, x, like.dtype), axis % x.ndim, like=like)


@lowers("_softmax")
def _softmax(t: Tracer, x: Tensor, axis: int, *_: Any) -> Any:
    return t.emit("Softmax", x, like=x, axis=axis % x.ndim) if x.ndim else NotImplemented


@lowers("layer_norm")
def _layer_norm(
    t: Tracer,
    x: Tensor,
    shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    x, weight = x.float(), torch.ones(shape) if weight is None else weight
    return t.emit("LayerNormalization", x, weight, *[bias] * (bias is not None), like=x, axis=-len(shape), epsilon=eps)


@lowers("rms_norm", infer=False)
def _torch_rms_norm(
    t: Tracer, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    weight = torch.ones(shape) if weight is None else weight
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return ops.rms_norm(x.flatten(-len(shape)), weight.flatten(), eps).reshape(x.shape)


@lowers("convolution")
def _convolution(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    strides, pads, dilations, transposed, _, groups = options
    if transposed:
        return NotImplemented
    like = t.result
    inputs = [cast(t, each, like.dtype) for each in (x, weight, bias) if each is not None]
    return t.emit("Conv", *inputs, like=like, strides=strides, pads=pads * 2, dilations=dilations, group=groups)
