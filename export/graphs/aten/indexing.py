"""Operators that take or give the places of values."""

from typing import Any

from torch import Tensor

from export.graphs.aten.dtypes import cast, working
from export.graphs.tracer import Tracer, lowers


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
    if not x.ndim or x.dtype != working(x.dtype):
        return NotImplemented
    return tuple(t.emit("TopK", x, [k], like=t.result, axis=axis % x.ndim, largest=int(largest)))
