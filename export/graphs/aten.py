"""Lowerings of PyTorch's own operators. Those not listed are traced through their decomposition."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from export import ops
from export.graphs.tracer import Spec, Tracer, is_dynamic, lowers

_END = 2**31 - 1
_TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.uint8: TensorProto.UINT8,
    torch.bool: TensorProto.BOOL,
}


def cast(t: Tracer, x: Tensor | float, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        return torch.tensor(x, dtype=dtype)
    if x.dtype == dtype or not x.is_meta:
        return x.to(dtype) if x.dtype != dtype else x
    return t.emit("Cast", x, like=Spec(x.shape, dtype), to=_TYPES[dtype])


@lowers("to", "_to_copy", "type_as", "clone", "contiguous", "detach", "alias")
def _convert(t: Tracer, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return cast(t, x, t.result.dtype)


# Elementwise


def _elementwise(op: str, t: Tracer, *operands: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    like = t.result
    return t.emit(op, *(cast(t, x, like.dtype) for x in operands), like=like)


def _compare(op: str, t: Tracer, x: Tensor, y: Tensor | float) -> Tensor:
    like = t.result
    dtype = torch.promote_types(x.dtype, y.dtype) if isinstance(y, Tensor) else x.dtype
    return t.emit(op, cast(t, x, dtype), cast(t, y, dtype), like=like)


for _op in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Exp", "Log", "Sqrt", "Reciprocal", "Floor", "Round"):
    lowers(_op.lower())(partial(_elementwise, _op))
for _op in ("Sin", "Cos", "Tanh", "Sigmoid", "Relu", "Erf"):
    lowers(_op.lower())(partial(_elementwise, _op))
for _name, _op in {"maximum": "Max", "minimum": "Min", "matmul": "MatMul", "mm": "MatMul", "bmm": "MatMul"}.items():
    lowers(_name)(partial(_elementwise, _op))
for _name, _op in {"lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}.items():
    lowers(_name)(partial(_compare, _op))


@lowers("rsub")
def _rsub(t: Tracer, x: Tensor, y: Tensor | float) -> Tensor:
    return _elementwise("Sub", t, y, x)


@lowers("rsqrt")
def _rsqrt(t: Tracer, x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@lowers("square")
def _square(t: Tracer, x: Tensor) -> Tensor:
    return x * x


@lowers("silu")
def _silu(t: Tracer, x: Tensor) -> Tensor:
    return t.emit("com.microsoft::QuickGelu", x, like=x, alpha=1.0)


@lowers("gelu")
def _gelu(t: Tracer, x: Tensor, approximate: str = "none") -> Tensor:
    return t.emit("com.microsoft::FastGelu" if approximate == "tanh" else "com.microsoft::Gelu", x, like=x)


@lowers("softplus")
def _softplus(t: Tracer, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return t.emit("Softplus", x, like=x) if beta == 1 else t.emit("Softplus", x * beta, like=x) / beta


@lowers("clamp")
def _clamp(t: Tracer, x: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    return t.emit("Clip", x, *(None if bound is None else cast(t, bound, x.dtype) for bound in (low, high)), like=x)


@lowers("clamp_min")
def _clamp_min(t: Tracer, x: Tensor, low: float) -> Tensor:
    return _clamp(t, x, low)


@lowers("where")
def _where(t: Tracer, condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    like = t.result
    return t.emit("Where", condition, cast(t, x, like.dtype), cast(t, y, like.dtype), like=like)


@lowers("masked_fill")
def _masked_fill(t: Tracer, x: Tensor, mask: Tensor, value: float) -> Tensor:
    return _where(t, mask, value, x)


# Shapes


@lowers("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(t: Tracer, x: Tensor, *_: Any) -> Tensor:
    return reshape(t, x, t.result.shape)


def reshape(t: Tracer, x: Tensor, shape: Sequence[int]) -> Tensor:
    if (maker := t.maker(x)) and maker.op == "Reshape":
        x = t.traced[maker.inputs[0]]
    if tuple(shape) == x.shape:
        return x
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
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(t, x, order)


@lowers("t")
def _t(t: Tracer, x: Tensor) -> Tensor:
    return _transpose(t, x, 0, -1)


@lowers("expand")
def _expand(t: Tracer, x: Tensor, *_: Any, **__: Any) -> Tensor:
    like = t.result
    return (
        x if like.shape == x.shape else t.emit("Expand", x, [1 if is_dynamic(n) else n for n in like.shape], like=like)
    )


@lowers("repeat")
def _repeat(t: Tracer, x: Tensor, times: Sequence[int]) -> Tensor:
    return x if t.result.shape == x.shape else t.emit("Tile", x, times, like=t.result)


@lowers("slice")
def _slice(
    t: Tracer, x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    if t.result.shape == x.shape:
        return x
    size = x.shape[axis]
    start, end, _ = slice(start, end).indices(size)
    bounds = [_END if bound == size else bound - size if is_dynamic(bound) else bound for bound in (start, end)]
    return t.emit("Slice", x, bounds[:1], bounds[1:], [axis % x.ndim], [step], like=t.result)


@lowers("select")
def _select(t: Tracer, x: Tensor, axis: int, index: int) -> Tensor:
    return x.narrow(axis, index, 1).squeeze(axis)


@lowers("split", "split_with_sizes")
def _split(t: Tracer, x: Tensor, sizes: Any, axis: int = 0) -> list[Tensor]:
    like, axis = t.result, axis % x.ndim
    if len(like) == 1:
        return [x]
    if axis == 1 and x.ndim == 3 and is_dynamic(len(x)):
        # The CPU's fused kernels take (1, tokens, channels). Splitting in that shape cancels the reshapes around them.
        parts = x.flatten(1)[None].split([part.shape[1] * x.shape[2] for part in like], 2)
        return [part.reshape(wanted.shape) for part, wanted in zip(parts, like, strict=True)]
    return t.emit("Split", x, [part.shape[axis] for part in like], like=like, axis=axis)


@lowers("unbind")
def _unbind(t: Tracer, x: Tensor, axis: int = 0) -> list[Tensor]:
    return [part.squeeze(axis) for part in x.split(1, axis)]


@lowers("cat")
def _cat(t: Tracer, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    like = t.result
    parts = [cast(t, part, like.dtype) for part in parts]
    return parts[0] if len(parts) == 1 else t.emit("Concat", *parts, like=like, axis=axis % len(like.shape))


@lowers("stack")
def _stack(t: Tracer, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([part.unsqueeze(axis) for part in parts], axis)


@lowers("constant_pad_nd")
def _pad(t: Tracer, x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
    like, padding = t.result, [*padding, *[0] * (2 * x.ndim - len(padding))]
    return t.emit("Pad", x, padding[-2::-2] + padding[::-2], cast(t, value, x.dtype), like=like) if any(padding) else x


# Indexing


@lowers("index_select")
def _index_select(t: Tracer, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return t.emit("Gather", x, indices, like=t.result, axis=axis % x.ndim)


@lowers("embedding")
def _embedding(t: Tracer, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return t.emit("Gather", table, ids, like=t.result)


@lowers("gather")
def _gather(t: Tracer, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    return t.emit("GatherElements", x, indices, like=t.result, axis=axis % x.ndim)


@lowers("scatter")
def _scatter(t: Tracer, x: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    return t.emit("ScatterElements", x, indices, updates, like=x, axis=axis % x.ndim)


@lowers("topk")
def _topk(
    t: Tracer, x: Tensor, k: int, axis: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Tensor, ...]:
    return tuple(t.emit("TopK", x, [k], like=t.result, axis=axis % x.ndim, largest=int(largest)))


# Reductions


def _reduce(op: str, t: Tracer, x: Tensor, axes: Sequence[int] = (), keepdim: bool = False) -> Tensor:
    like, axes = t.result, [axis % x.ndim for axis in axes or range(x.ndim)]
    if op == "ReduceSum":
        return t.emit(op, cast(t, x, like.dtype), axes, like=like, keepdims=int(keepdim))
    return t.emit(op, x, like=like, axes=axes, keepdims=int(keepdim))


for _name, _op in {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}.items():
    lowers(_name)(partial(_reduce, _op))


@lowers("argmax")
def _argmax(t: Tracer, x: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    return t.emit("ArgMax", x, like=t.result, axis=axis % x.ndim, keepdims=int(keepdim))


@lowers("cumsum")
def _cumsum(t: Tracer, x: Tensor, axis: int) -> Tensor:
    return t.emit("CumSum", x, axis % x.ndim, like=x)


@lowers("_softmax")
def _softmax(t: Tracer, x: Tensor, axis: int, *_: Any) -> Tensor:
    return t.emit("Softmax", x, like=x, axis=axis % x.ndim)


@lowers("layer_norm")
def _layer_norm(
    t: Tracer, x: Tensor, shape: list[int], weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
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
    inputs = [x, weight] if bias is None else [x, weight, bias]
    return t.emit("Conv", *inputs, like=t.result, strides=strides, pads=pads * 2, dilations=dilations, group=groups)
