"""Casts, and the types in which ONNX Runtime does arithmetic."""

from typing import Any

import torch
from onnx import helper
from torch import Tensor

from export.graphs.tracer import Spec, Tracer, lowers, numpy_dtype


def cast(t: Tracer, x: Tensor | float, dtype: torch.dtype) -> Tensor:
    if not isinstance(x, Tensor):
        x = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else torch.int64)
    if x.dtype == dtype or not x.is_meta:
        return x.to(dtype) if x.dtype != dtype else x
    if dtype == torch.bool and not x.is_floating_point() and (maker := t.maker(x)) and maker.op == "Cast":
        return (x == 0) == 0  # ONNX Runtime 1.24 would merge the two casts, and keep 0.5 from becoming 0
    return t.emit("Cast", x, like=Spec(x.shape, dtype), to=helper.np_dtype_to_tensor_dtype(numpy_dtype(dtype)))


def working(dtype: torch.dtype) -> torch.dtype:
    """The type in which ONNX Runtime can do the arithmetic of `dtype`."""
    return torch.int32 if dtype in (torch.bool, torch.uint8) else dtype


def operand(t: Tracer, x: Tensor | float, dtype: torch.dtype) -> Tensor:
    """`x` with the value that it has in `dtype`, in the working type."""
    return cast(t, cast(t, x, dtype), working(dtype))


def compute(t: Tracer, op: str, *inputs: Any, like: Spec, **attributes: Any) -> Tensor:
    """Adds a node in the working type, and gives its result that of `like`."""
    return cast(t, t.emit(op, *inputs, like=Spec(like.shape, working(like.dtype)), **attributes), like.dtype)


@lowers("to", "_to_copy", "type_as", "clone", "contiguous", "detach", "detach_", "alias")
def _convert(t: Tracer, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return cast(t, x, t.result.dtype)
