"""Arithmetic, comparisons and activations."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from export.graphs.aten.dtypes import cast, compute, operand, working
from export.graphs.tracer import Spec, Tracer, lowers

_HALF = torch.finfo(torch.float16)


def _elementwise(op: str, t: Tracer, x: Tensor | float, y: Tensor | float | None = None) -> Tensor:
    like, operands = t.result, [x] if y is None else [x, y]
    if like.dtype == torch.float16 and any(map(_exceeds_half, operands)):
        return t.emit(op, *(cast(t, x, torch.float32) for x in operands), like=Spec(like.shape, torch.float32)).half()
    return compute(t, op, *(operand(t, x, like.dtype) for x in operands), like=like)


def _exceeds_half(x: Tensor | float) -> bool:
    """PyTorch applies a number to a float16 tensor without rounding it first."""
    return not isinstance(x, Tensor) and (0 < abs(x) < _HALF.tiny or _HALF.max < abs(x) < math.inf)


def _rounding(op: str, t: Tracer, x: Tensor) -> Tensor:
    return t.emit(op, x, like=x) if x.is_floating_point() else x


def _compare(op: str, t: Tracer, x: Tensor, y: Tensor | float) -> Tensor:
    like, dtype = t.result, torch.result_type(x, y)
    return t.emit(op, operand(t, x, dtype), operand(t, y, dtype), like=like)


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
    if numbers and like.dtype == working(like.dtype):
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
    return compute(t, "Where", condition.bool(), operand(t, x, like.dtype), operand(t, y, like.dtype), like=like)


@lowers("masked_fill")
def _masked_fill(t: Tracer, x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    return _where(t, mask, value, x)
