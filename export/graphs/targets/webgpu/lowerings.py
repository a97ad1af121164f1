"""WebGPU's own lowerings.

Layers see the same types as on DirectML. But a float32 value that was only widened from float16 is added, normalized,
activated and rotated in float16, and widened again. The casts between such operators cancel, and never reach the graph.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs import kernels
from export.graphs.matrices import packed_product
from export.graphs.target import Lowering
from export.graphs.targets.webgpu.attention import attend, attend_all
from export.graphs.tracer import Spec, Tracer
from runtime.bundle.ports import VERIFY_WIDTH

SHORTEST_SORT = 2048
"""`TopK` sorts a row of this length in one dispatch. A longer one takes over a hundred."""
LARGEST_SCAN_HEAD = 256
OPEN_GATE = 32.0
"""Its SiLU is itself, to the last bit."""
NORM_GAIN, GATED_ROW = 2.0**15, 128
"""With the square of this gain as its epsilon, a norm leaves alone any row whose RMS is under 1,000."""
FEW_ROWS = 512
"""An unquantized matrix with no more rows is a gate or a router."""
RUN = 256


# Float16


def half_stream(embedded: Tensor) -> Tensor:
    return embedded.half().float()


def _narrow(t: Tracer, x: Any) -> Tensor | None:
    """`x` in float16, if that needs no kernel."""
    if not isinstance(x, Tensor) or not x.is_meta or t.packed(x):
        return None
    if x.dtype == torch.float16:
        return x
    if x.dtype != torch.float32 or not (maker := t.maker(x)) or maker.op not in ("Cast", "Reshape"):
        return None
    source = _narrow(t, t.traced[maker.inputs[0]])
    return None if source is None else source.reshape(x.shape)


def _to(t: Tracer, x: Tensor, *arguments: Any, **options: Any) -> Any:
    if torch.float16 not in [each for each in (*arguments, *options.values()) if isinstance(each, torch.dtype)]:
        return NotImplemented
    if (half := _narrow(t, x)) is None:
        half = t.loaded_as(x, Spec(x.shape, torch.float16))
    return NotImplemented if half is None else half


def _add(t: Tracer, x: Tensor, y: Any, **options: Any) -> Any:
    if options:
        return NotImplemented
    a, b = _narrow(t, x), _narrow(t, y)
    if a is None or b is None or x.dtype == y.dtype == torch.float16:
        return NotImplemented
    return (a + b).float()


def _rms_norm(t: Tracer, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The kernel sums in float32 whatever its type. It takes no weight for each head."""
    half = _narrow(t, x)
    x, weight = (x.float(), weight) if half is None else (half, weight.half())
    if weight.ndim == 1:
        return kernels.rms_norm(t, x, weight, eps).float()
    return (kernels.rms_norm(t, x, torch.ones(x.shape[-1], dtype=x.dtype), eps) * weight).float()


def _rotate(t: Tracer, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if (half := _narrow(t, x)) is None:
        return kernels.rotate(t, x, cos, sin)
    return kernels.rotate(t, half, cos.half(), sin.half()).to(x.dtype)


def _gelu(t: Tracer, x: Tensor, approximate: str = "none") -> Any:
    half = _narrow(t, x)
    return NotImplemented if half is None or half is x else F.gelu(half, approximate=approximate).float()


def _linear(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """Only a float16 `MatMul` by a transposed matrix has a kernel for one token. `Gemm` takes 20 times as long."""
    if packed := t.packed(weight):
        half = _narrow(t, x)
        if bias is not None and len(packed.scales) == len(weight):  # without fine rows, the kernel can add it
            flat = (x if half is None else half).reshape(-1, x.shape[-1])
            return packed_product(t, flat, packed, bias).reshape(*x.shape[:-1], len(weight)).float()
        return NotImplemented if half is None or half is x else F.linear(half, weight, bias)
    if len(weight) > FEW_ROWS or (half := _narrow(t, x)) is None:
        return NotImplemented
    if (transposed := t.loaded_as(weight, Spec(weight.shape[::-1], torch.float16), "transposed")) is None:
        return NotImplemented
    if len(half) > VERIFY_WIDTH and half.ndim == 2 and half.shape[1] % RUN == 0:
        # So few rows would leave most of a GPU idle. Each run of the columns is a product of its own.
        runs = half.unflatten(1, (-1, RUN)).transpose(0, 1) @ transposed.unflatten(0, (-1, RUN))
        y = runs.float().sum([0])
    else:
        y = (half @ transposed).float()
    return y if bias is None else y + bias


# Fewer dispatches without the newer kernels


def _scan(t: Tracer, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *others: Any) -> Any:
    """One token, in the shape (1, heads, dk, dv) that the state has as a port. Even a reshape takes the host time."""
    state, count, delta = others
    if len(q) > 1 or count is not None:
        return NotImplemented
    heads = len(state)
    key_heads = torch.arange(heads, dtype=torch.int32)[:, None] // (heads // q.shape[1])
    q, k = (_heads(t, x.float(), key_heads) for x in (q, k))
    state, v = state[None] * g.exp()[..., None], v.float()[:, :, None]
    state = state + k.mT * (beta[..., None] * (v - k @ state if delta else v))
    return (q @ state).squeeze(2), state.squeeze(0)


def _heads(t: Tracer, x: Tensor, heads: Tensor) -> Tensor:
    """x[:, heads]. If `x` is a part of a `Split` by heads, it is taken from the whole."""
    if (split := t.maker(x)) and split.op == "Split" and split.attributes["axis"] == 1:
        before = split.outputs[: split.outputs.index(t.name(x))]
        x, heads = t.traced[split.inputs[0]], heads + sum(t.traced[name].shape[1] for name in before)
    return t.emit("Gather", x, heads, like=Spec((len(x), *heads.shape, x.shape[2]), x.dtype), axis=1)


def _gated_norm(t: Tracer, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """A norm gives its result the type of its weight, which spares a cast."""
    ones = torch.ones(x.shape[2], dtype=gate.dtype)
    normed = t.emit("SimplifiedLayerNormalization", x, ones, like=Spec(x.shape, gate.dtype), axis=-1, epsilon=eps)
    return (normed * weight.to(gate.dtype)).flatten(1) * F.silu(gate)


# What it has no sound kernel for


def _slice(t: Tracer, x: Tensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    places = range(x.shape[axis])[start:end:step]
    if x.is_floating_point() or len(places) == x.shape[axis]:
        return NotImplemented
    return x.index_select(axis, torch.tensor(places, dtype=torch.int32))


def _short_conv(t: Tracer, x: Tensor, window: Tensor, count: Tensor | None, weight: Tensor, bias: Tensor | None) -> Any:
    """Written out for a few tokens, because `Conv` needs its input and its result transposed."""
    (tokens, channels), size = x.shape, len(window)
    if tokens > VERIFY_WIDTH:
        return NotImplemented
    if (taps := t.loaded_as(weight, Spec((size + 1, channels), weight.dtype), "transposed")) is None:
        return NotImplemented
    joined = torch.cat([window[None], x[None]], 1).squeeze(0)
    if tokens == 1:
        y = (joined[None] * taps).sum([1])
    else:
        first, *others = (joined[tap:][:tokens] * taps[tap] for tap in range(size + 1))
        y = sum(others, first)
    return y if bias is None else y + bias, _next_window(joined, size, count)


def _next_window(joined: Tensor, size: int, count: Tensor | None) -> Tensor:
    """Taken in the shape of the state, so that no reshape follows the kernel."""
    if count is None:
        return joined[None][:, -size:].squeeze(0)
    return joined[None].index_select(1, count + torch.arange(size, dtype=torch.int32)).squeeze(0)


def top(scores: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The k largest of each row, and their `ids` or places. They all lie in the k groups with the largest maxima."""
    rows, length = scores.shape
    if length <= SHORTEST_SORT:
        values, places = scores.topk(k)
        return values, places if ids is None else ids.gather(1, places)
    size = math.ceil(length / SHORTEST_SORT)
    groups = math.ceil(length / size)

    def grouped(x: Tensor) -> Tensor:
        return F.pad(x, (0, size * groups - length), value=torch.finfo(x.dtype).min).view(rows, size, groups)

    best = grouped(scores).amax([1]).topk(k).indices[:, None]
    members = best.expand(rows, size, k)
    ids = best.float() + groups * torch.arange(float(size))[:, None] if ids is None else grouped(ids).gather(2, members)
    return top(grouped(scores).gather(2, members).flatten(1), k, ids.flatten(1))


# The kernels of ONNX Runtime 1.30


def _fused_conv(
    t: Tracer, x: Tensor, window: Tensor, count: Tensor | None, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    inputs = x.float()[None], weight.squeeze(3), bias, window[None]
    y, after = t.emit("com.microsoft::CausalConvWithState", *inputs, like=[inputs[0], inputs[3]], channels_last=1)
    if count is None:
        return y.squeeze(0), after.squeeze(0)
    size = len(window)
    if len(x) > size:  # only the last real rows are joined, which spares a copy of x
        skipped = (count - size).clamp(min=0)
        x, count = x.index_select(0, skipped + torch.arange(size, dtype=torch.int32)), count - skipped
    return y.squeeze(0), _next_window(torch.cat([window, x]), size, count)


def _fused_scan(t: Tracer, q: Tensor, *others: Any) -> Any:
    return kernels.scan(t, q, *others) if q.shape[2] <= LARGEST_SCAN_HEAD else NotImplemented


def _fused_gates(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    a, b = F.linear(x, weight).float()[None].chunk(2, 2)
    half = t.bind(torch.empty(len(rate), device="meta"), t.origins[id(bias)][0], 0)
    g, beta = t.emit("com.microsoft::LinearAttentionGate", a, half, rate.flatten(), b, like=[a, b])
    return g.view(len(x), -1, 1), beta.view(len(x), -1, 1)


def _fused_rms_norm(t: Tracer, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The plain kernel leaves most threads idle on a row as short as a head. The gated one, held open, does not."""
    if x.ndim < 3 or (weight.ndim == 1 and weight.is_meta):
        return _rms_norm(t, x, weight, eps)
    x = x.float() if (half := _narrow(t, x)) is None else half
    gate = t.emit("Expand", torch.tensor(OPEN_GATE, dtype=x.dtype), x.shape, like=x)
    scale = (torch.ones(x.shape[-1]) if weight.ndim > 1 else weight) / OPEN_GATE
    y = t.emit("com.microsoft::GatedRMSNorm", x, scale.to(x.dtype), gate, like=x, epsilon=eps)
    return (y * weight.to(x.dtype) if weight.ndim > 1 else y).float()


def _fused_gated_norm(t: Tracer, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    flat, ones = x.flatten(1).to(gate.dtype), torch.ones(x.shape[2], dtype=gate.dtype)
    y = t.emit("com.microsoft::GatedRMSNorm", flat, ones, gate, like=gate, epsilon=eps)
    return (y.view(x.shape) * weight.to(gate.dtype)).flatten(1)


def _fused_mul(t: Tracer, x: Tensor, y: Any) -> Any:
    """SiLU(gate) * y, by a gated norm that does not normalize. Only decoding feels the dispatch saved."""
    if not (silu := t.maker(x)) or silu.op != "com.microsoft::QuickGelu" or not isinstance(y, Tensor):
        return NotImplemented
    alike = x.shape == y.shape and x.dtype == y.dtype == torch.float16
    if not alike or x.shape[-1] % GATED_ROW or len(x) >= VERIFY_WIDTH:
        return NotImplemented
    gain = torch.full((GATED_ROW,), NORM_GAIN, dtype=x.dtype)
    return t.emit("com.microsoft::GatedRMSNorm", y, gain, t.traced[silu.inputs[0]], like=x, epsilon=NORM_GAIN**2)


PORTABLE: dict[str, Lowering] = {
    "to": _to,
    "_to_copy": _to,
    "add": _add,
    "gelu": _gelu,
    "linear": _linear,
    "slice": _slice,
    "deltaport::rms_norm": _rms_norm,
    "deltaport::rotate": _rotate,
    "deltaport::attend": attend,
    "deltaport::attend_all": attend_all,
    "deltaport::short_conv": _short_conv,
    "deltaport::scan": _scan,
    "deltaport::gated_norm": _gated_norm,
}
FUSED: dict[str, Lowering] = {
    **PORTABLE,
    "mul": _fused_mul,
    "deltaport::rms_norm": _fused_rms_norm,
    "deltaport::short_conv": _fused_conv,
    "deltaport::scan": _fused_scan,
    "deltaport::delta_gates": _fused_gates,
    "deltaport::gated_norm": _fused_gated_norm,
}
