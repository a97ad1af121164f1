"""Lowerings of linear layers and embeddings, whose weights may be quantized."""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs.tracer import Packed, Spec, Tracer, lowers

MAX_PRODUCT_WEIGHTS = 2**25
"""DirectML's generic kernel unpacks a whole matrix into scratch memory, so a larger one is multiplied in slabs."""


@lowers("linear", infer=False)
def linear(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, columns = weight.shape
    flat = x.reshape(-1, columns)
    if (packed := t.packed(weight)) is None:
        inputs = [flat.float(), weight] if bias is None else [flat.float(), weight, bias]
        y = t.emit("Gemm", *inputs, like=Spec((len(flat), rows), torch.float32), transB=1)
    else:
        y = packed_product(t, flat, packed)
        y = y if bias is None else y + bias  # DirectML's MatMulNBits throws on a bias
    return y.reshape(*x.shape[:-1], rows)


def packed_product(t: Tracer, x: Tensor, matrix: Packed) -> Tensor:
    """x (tokens, columns) times the transpose of a quantized (rows, columns) matrix."""
    (rows, blocks), layout, dtype = matrix.scales.shape, matrix.layout, t.target.products
    columns = blocks * layout.block
    x = F.pad(x.to(dtype), (0, columns - x.shape[1]))
    slab = max(1, MAX_PRODUCT_WEIGHTS // columns) if t.target.static else rows
    codes, scales = matrix.codes.split(slab), matrix.scales.to(dtype).split(slab)
    zeros = [()] * len(codes) if matrix.zeros is None else [(part,) for part in matrix.zeros.split(slab)]
    options = {"K": columns, "bits": layout.bits, "block_size": layout.block}
    if t.target.int8_activations:
        options["accuracy_level"] = 4
    products = [
        t.emit("com.microsoft::MatMulNBits", x, c, s, *z, like=Spec((len(x), len(c)), dtype), N=len(c), **options)
        for c, s, z in zip(codes, scales, zeros, strict=True)
    ]
    return torch.cat(products, 1)


@lowers("embedding")
def _embedding(t: Tracer, table: Tensor, ids: Tensor, *_: object) -> Tensor:
    """Gathers packed rows and unpacks them, as DirectML has no GatherBlockQuantized."""
    like = t.result
    if (packed := t.packed(table)) is None:
        return t.emit("Gather", table, ids, like=like)
    rows, bits = packed.map(lambda part: part.index_select(0, ids.flatten())), packed.layout.bits
    blocks = rows.scales.shape[1]
    zeros = 2 ** (bits - 1) if rows.zeros is None else _unpack(rows.zeros, bits)[:, :blocks, None]
    values = (_unpack(rows.codes, bits) - zeros) * rows.scales[..., None]
    return values.flatten(1)[:, : table.shape[1]].reshape(like.shape)


def _unpack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.float()
    fields = (torch.arange(256)[:, None] >> torch.arange(0, 8, bits)) % 2**bits
    return F.embedding(codes.int(), fields.float()).flatten(-2)
