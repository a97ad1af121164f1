"""Grids for blocks of weights, and rounding to the nearest point on them."""

import torch
from torch import Tensor

from quantize.formats import Format, QuantizedMatrix

CACHED_WEIGHTS = 2**19
"""Rounding makes several passes, so it takes as many weights at a time as a processor's cache holds."""
SMALLEST_SCALE = 2.0**-24


def storable(scale: Tensor) -> Tensor:
    """The nearest float16 value that is not zero, in float32."""
    return scale.abs().clamp_(min=SMALLEST_SCALE).half().float().copysign_(scale)


def fit_grid(low: Tensor, high: Tensor, form: Format, span: Tensor | float = 1.0) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point for blocks with these extremes.

    The grid covers `span` of each block's range, so a span below 1 clips.
    """
    if not form.zeros:
        # There is one more code below the middle than above it. The scale's sign gives it to the largest weight.
        scale = storable(torch.where(high > -low, high, low) * span / -form.middle)
        return scale, torch.full_like(scale, form.middle)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = storable((high - low) * span / form.top)
    zero = (form.top - (low + high) / scale) / 2
    return scale, zero.round_().clamp_(0, form.top)


def round_to_nearest(weight: Tensor, form: Format) -> QuantizedMatrix:
    """Quantizes (rows, columns) on grids that span each block, without calibration."""
    rows, columns = weight.shape
    codes = weight.new_empty((rows, form.blocks(columns), form.block), dtype=torch.uint8)
    blocks = form.pad(weight).reshape(codes.shape)
    scales, zeros = fit_grid(blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True), form)
    step = max(1, CACHED_WEIGHTS // columns)
    for slab, scale, zero, out in zip(*(tensor.split(step) for tensor in (blocks, scales, zeros, codes)), strict=True):
        # PyTorch converts floats to int16 with vector instructions, but not to uint8.
        out.copy_((slab / scale).round_().add_(zero).clamp_(0, form.top).to(torch.int16))
    return QuantizedMatrix(form, columns, codes, scales[..., 0].half(), zeros[..., 0].to(torch.uint8))


def sample_rows(rows: int, count: int) -> slice:
    """About `count` evenly spaced rows. The stride is odd, so that it does not lock onto one channel of every head."""
    return slice(None, None, rows // count | 1)
