"""Operators that combine the values along an axis: sums, norms and convolutions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from export import ops
from export.graphs.aten.dtypes import cast, compute, operand
from export.graphs.tracer import Tracer, lowers


def _reduce(
    op: str, t: Tracer, x: Tensor, axes: Sequence[int] | None = None, keepdim: bool = False, *, dtype: object = None
) -> Tensor:
    like = t.result
    if not x.ndim:
        return cast(t, x, like.dtype)
    x, axes = operand(t, x, like.dtype), [axis % x.ndim for axis in axes or range(x.ndim)]
    if op == "ReduceSum":
        return compute(t, op, x, axes, like=like, keepdims=int(keepdim))
    return compute(t, op, x, like=like, axes=axes, keepdims=int(keepdim))


for _name, _op in {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}.items():
    lowers(_name)(partial(_reduce, _op))


@lowers("argmax")
def _argmax(t: Tracer, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    like = t.result
    if axis is None or not x.ndim:
        return x.flatten().argmax(0).reshape(like.shape)
    return t.emit("ArgMax", operand(t, x, x.dtype), like=like, axis=axis % x.ndim, keepdims=int(keepdim))


@lowers("cumsum")
def _cumsum(t: Tracer, x: Tensor, axis: int, *, dtype: object = None) -> Tensor:
    like = t.result
    if not x.ndim:
        return cast(t, x, like.dtype)
    return compute(t, "CumSum", operand(t, x, like.dtype), axis % x.ndim, like=like)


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
