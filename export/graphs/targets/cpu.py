"""The CPU's programs. It repacks the weights for each graph, so one graph serves any number of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from export import ops
from export.graphs import kernels
from export.graphs.builder import Arm
from export.graphs.experts.branched import branched
from export.graphs.experts.fused import fused
from export.graphs.kernels import first_rows
from export.graphs.lengths import is_dynamic
from export.graphs.target import Lowering, Target
from export.graphs.tracer import Spec, Tracer
from export.ops.scan import CHUNK
from runtime.bundle.ports import VERIFY_WIDTH


def _rms_norm(t: Tracer, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if weight.ndim > 1:  # the kernel is slow with a weight for each head
        return ops.rms_norm(x, torch.ones(x.shape[-1]), eps) * weight
    return kernels.rms_norm(t, x, weight, eps)


def _index_select(t: Tracer, x: Tensor, axis: int, indices: Tensor) -> Any:
    """On single values, `Gather` takes five times as long as `GatherElements`."""
    if x.ndim != 2 or axis % 2 != 1 or indices.ndim != 1 or not indices.is_meta:
        return NotImplemented
    return x.gather(1, indices.expand(len(x), -1))


def _portable_scan(t: Tracer, *arguments: Any) -> Any:
    *rows, state, _, delta = arguments
    if not is_dynamic(len(rows[0])):
        return NotImplemented
    return _by_length(t, partial(ops.scan, state=state, count=None, delta=delta), rows, [1, VERIFY_WIDTH, CHUNK])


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
        short = Arm(nodes, [t.name(x) for x in padded(sizes[0])])
    with t.builder.branch() as nodes:
        results = _by_length(t, scan, rows, sizes[1:])
        long = Arm(nodes, [t.name(x) for x in results])
    return tuple(t.emit("If", length <= sizes[0], like=list(results), then_branch=short, else_branch=long))


_LOWERINGS: dict[str, Lowering] = {
    "index_select": _index_select,
    "deltaport::rms_norm": _rms_norm,
    "deltaport::rotate": kernels.rotate,
    "deltaport::attend": kernels.attend,
    "deltaport::scan": _portable_scan,
}
_CPU = Target(
    "cpu",
    widths=(CHUNK,),
    padded=False,
    weights_as_inputs=False,
    int8_activations=True,
    lowerings=_LOWERINGS,
    experts=branched,
)
_FUSED = replace(
    _CPU,
    onnxruntime=(1, 25, 1),
    widths=(256,),
    two_bits=(1, 29),  # before that only with AVX-512, and 200 times slower without
    lowerings=_LOWERINGS | {"deltaport::scan": kernels.scan},
)
TARGETS = {
    "cpu-experts": replace(
        _FUSED,
        onnxruntime=(1, 31),
        experts=fused,
        serves=lambda matrices: any(".experts." in name for name in matrices),
    ),
    "cpu-fused": _FUSED,
    "cpu": _CPU,
    "cpu-plain": replace(_CPU, int8_activations=False, speculates=False, serves=bool),
}
