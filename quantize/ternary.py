"""Matrices that were trained to hold -1, 0 or 1 times a scale. They need no search, and take 2 bits a weight."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from quantize.errors import QuantizationError
from quantize.formats import Format, QuantizedMatrix
from quantize.layer import Result, relative_error
from quantize.rounding import storable


def ternary_linears(layer: nn.Module) -> dict[str, nn.Linear]:
    """By the `state_dict` key of their weight."""
    return {
        f"{name}.weight": module
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and getattr(module, "storage", None) == "ternary"
    }


def ternary_format(columns: int) -> Format:
    """The longest blocks that need no padding, up to the 128 at which the CPU's 2-bit kernel stops being fast."""
    return Format(2, 128 if columns % 128 == 0 else 64 if columns % 64 == 0 else 32, zeros=False)


def store_ternary(weight: Tensor) -> QuantizedMatrix:
    """Keeps every sign of (rows, columns), and rounds each row's scale to float16."""
    rows, columns = weight.shape
    form, scales, signs = ternary_format(columns), weight.abs().amax(1, keepdim=True), weight.sign()
    if not torch.equal(signs * scales, weight):
        raise QuantizationError("a matrix that is declared ternary has other values than -1, 0 and 1 times a scale")
    codes = form.pad(signs).add_(form.middle).to(torch.int16).to(torch.uint8).view(rows, -1, form.block)
    scales = storable(scales).half().repeat(1, codes.shape[1])
    return QuantizedMatrix(form, columns, codes, scales, torch.full_like(scales, form.middle, dtype=torch.uint8))


def ternary_results(layer: nn.Module) -> Iterator[Result]:
    for name, linear in ternary_linears(layer).items():
        matrix = store_ternary(linear.weight)
        yield Result(name, matrix, relative_error(linear.weight, matrix))
