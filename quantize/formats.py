"""Block formats, and matrices held in them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.errors import QuantizationError

FINE, ORDER = "fine", "order"
"""The keys of a matrix's fine rows, and of each row's place among the others followed by those."""


@dataclass(frozen=True)
class Format:
    """Each run of `block` weights in a row shares a float16 scale, and has its own zero point if `zeros` is set."""

    bits: Literal[2, 4, 8]
    block: Literal[16, 32, 64, 128, 256]
    zeros: bool
    fine_rows: tuple[int, ...] = field(default=(), repr=False)
    """These rows are stored apart, at 8 bits."""

    @property
    def top(self) -> int:
        """The largest code."""
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of a format that stores none."""
        return 2 ** (self.bits - 1)

    def blocks(self, columns: int) -> int:
        return math.ceil(columns / self.block)

    def pad(self, weight: Tensor) -> Tensor:
        """Fills the last axis with zeros up to whole blocks."""
        missing = -weight.shape[-1] % self.block
        return F.pad(weight, (0, missing)) if missing else weight

    def fields(self, rows: int, columns: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The type and shape of each tensor of `QuantizedMatrix.pack`."""
        if count := len(self.fine_rows):
            fine = {f"{FINE}.{key}": each for key, each in fine_format(columns).fields(count, columns).items()}
            return replace(self, fine_rows=()).fields(rows - count, columns) | fine | {ORDER: (torch.int32, (rows,))}
        blocks = self.blocks(columns)
        fields: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "codes": (torch.uint8, (rows, blocks, self.block * self.bits // 8)),
            "scales": (torch.float16, (rows, blocks)),
        }
        if self.zeros:
            fields["zeros"] = (torch.uint8, (rows, math.ceil(blocks * self.bits / 8)))
        return fields

    def nbytes(self, rows: int, columns: int) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.fields(rows, columns).values())


def fine_format(columns: int) -> Format:
    """That of a matrix's fine rows."""
    return Format(8, 32 if columns % 64 else 64, zeros=False)


@dataclass(frozen=True)
class QuantizedMatrix:
    """The matrix `(codes - zeros) * scales`, cut to `columns`."""

    format: Format
    columns: int
    codes: Tensor
    """uint8 (rows, blocks, block), one code a byte."""
    scales: Tensor
    """float16 (rows, blocks)."""
    zeros: Tensor
    """uint8 (rows, blocks)."""
    fine: QuantizedMatrix | None = None
    """The format's fine rows, which replace those above."""

    def __post_init__(self) -> None:
        if not self.scales.isfinite().all():
            raise QuantizationError("its weights are too large for float16 scales")

    @classmethod
    def stack(cls, slabs: list[Self], order: slice | Tensor = slice(None)) -> Self:
        """Joins runs of rows, and takes them in `order`."""
        return cls(
            slabs[0].format,
            slabs[0].columns,
            torch.cat([slab.codes for slab in slabs])[order],
            torch.cat([slab.scales for slab in slabs])[order],
            torch.cat([slab.zeros for slab in slabs])[order],
        )

    def dequantize(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Returns float32 (rows, columns)."""
        values = self.codes[rows].float().sub_(self.zeros[rows, :, None]).mul_(self.scales[rows, :, None])
        values = values.flatten(1)[:, : self.columns]
        if self.fine:
            places = self._order[rows] - (len(self.codes) - len(self.fine.codes))
            values[places >= 0] = self.fine.dequantize(places[places >= 0])
        return values

    def pack(self) -> dict[str, Tensor]:
        """The tensors that `MatMulNBits` reads."""
        packed = {"codes": _pack(self.codes, self.format.bits), "scales": self.scales}
        if self.format.zeros:
            packed["zeros"] = _pack(self.zeros, self.format.bits)
        if not self.fine:
            return packed
        order = self._order
        coarse = order < len(order) - len(self.fine.codes)
        fine = {f"{FINE}.{key}": each for key, each in self.fine.pack().items()}
        return {key: each[coarse] for key, each in packed.items()} | fine | {ORDER: order.int()}

    @cached_property
    def _order(self) -> Tensor:
        ranks = torch.zeros(len(self.codes), dtype=torch.long)
        ranks[list(self.format.fine_rows)] = 1 + torch.arange(len(self.format.fine_rows))
        return ranks.argsort(stable=True).argsort().to(self.codes.device)

    @classmethod
    def unpack(cls, form: Format, columns: int, packed: dict[str, Tensor]) -> Self:
        scales = packed["scales"]
        if form.zeros:
            zeros = _unpack(packed["zeros"], form.bits)[:, : scales.shape[1]]
        else:
            zeros = torch.full_like(scales, form.middle, dtype=torch.uint8)
        return cls(form, columns, _unpack(packed["codes"], form.bits), scales, zeros)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Packs the last axis into bytes, from the low bits up."""
    if missing := -codes.shape[-1] % (8 // bits):
        codes = F.pad(codes, (0, missing))
    while bits < 8:  # joining neighbours as one int16 is a vectorized pass, which two strided views are not
        pairs = codes.contiguous().view(torch.int16)
        codes, bits = (pairs >> 8 - bits).bitwise_or_(pairs).to(torch.uint8), 2 * bits
    return codes


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(-2)
