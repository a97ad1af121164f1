"""Lowerings of linear layers, whose weights may be quantized."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from export.graphs.tracer import Packed, Spec, Tracer, lowers
from quantize.formats import FINE, ORDER
from runtime.bundle.weights import WIDENED

_FEW_ROWS = 128


@lowers("linear", infer=False)
def linear(t: Tracer, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, columns = weight.shape
    flat = x.reshape(-1, columns)
    if (packed := t.packed(weight)) and len(packed.scales) < rows:
        y = _with_fine_rows(t, flat, weight, len(packed.scales))
    elif t.target.slab and rows * columns > t.target.slab and id(weight) in t.origins:
        pairs = math.ceil(rows * columns / t.target.slab / 2)  # so that the halves of a gated MLP come apart for free
        y = in_slabs(t, flat, weight, math.ceil(rows / 2 / pairs))
    elif packed:
        y = packed_product(t, flat, packed)
    elif len(flat) == 1 and rows <= _FEW_ROWS:  # as a batch of dot products, with the bias: one dispatch, not three
        y, bias = flat.float() @ weight[..., None], None if bias is None else bias.view(rows, 1, 1)
    else:
        y = t.emit("Gemm", flat.float(), weight, like=Spec((len(flat), rows), torch.float32), transB=1)
    y = y if bias is None else y + bias
    return y.reshape(*x.shape[:-1], rows)


def _with_fine_rows(t: Tracer, x: Tensor, weight: Tensor, coarse: int) -> Tensor:
    """Two products, whose results are put back in order."""
    (rows, columns), (name, _) = weight.shape, t.origins[id(weight)]
    counts = {name: coarse, f"{name}.{FINE}": rows - coarse}
    parts = [F.linear(x, t.bind(torch.empty(count, columns, device="meta"), each)) for each, count in counts.items()]
    order = t.bind(torch.empty(rows, dtype=torch.int32, device="meta"), f"{name}.{ORDER}")
    return torch.cat(parts, 1).index_select(1, order)


def in_slabs(t: Tracer, x: Tensor, weight: Tensor, step: int) -> Tensor:
    """The product with a stored matrix, `step` rows after another."""
    (rows, columns), (name, start), parts = weight.shape, t.origins[id(weight)], list[Tensor]()
    for first in range(0, rows, step):
        if parts:  # reading the last slab's result keeps the two from running at once, each with scratch memory
            x = torch.where(torch.tensor(True), x.to(parts[-1].dtype), parts[-1][:, :1])
        some = torch.empty(min(step, rows - first), columns, device="meta")
        parts.append(F.linear(x, t.bind(some, name, start + first)))
    return torch.cat(parts, 1)


def packed_product(t: Tracer, x: Tensor, matrix: Packed, bias: Tensor | None = None) -> Tensor:
    """x (tokens, columns) times the transpose of a quantized (rows, columns) matrix. DirectML takes no `bias`."""
    if matrix.layout.bits == 2 and t.target.two_bits is None:
        matrix = _widened(t, matrix)
    (rows, blocks), layout, dtype = matrix.scales.shape, matrix.layout, t.target.products
    columns = blocks * layout.block
    x = F.pad(x.to(dtype), (0, columns - x.shape[1]))
    options = {"K": columns, "bits": layout.bits, "block_size": layout.block}
    if t.target.int8_activations:
        options["accuracy_level"] = 4
    inputs: list[Tensor | None] = [x, matrix.codes, matrix.scales.to(dtype)]
    if bias is not None:
        inputs += [matrix.zeros, None, bias.to(dtype)]
    elif matrix.zeros is not None:
        inputs.append(matrix.zeros)
    return t.emit("com.microsoft::MatMulNBits", *inputs, like=Spec((len(x), rows), dtype), N=rows, **options)


def _widened(t: Tracer, matrix: Packed) -> Packed:
    """The same values in 4 bits. The runtime widens what it uploads to a GPU, and the CPU folds a lookup at load."""
    rows, blocks, size = matrix.codes.shape
    codes = t.loaded_as(matrix.codes, Spec((rows, blocks, 2 * size), torch.uint8), "widened")
    if codes is None:
        codes = F.embedding(matrix.codes.int(), torch.from_numpy(WIDENED)).flatten(2)
    return Packed(matrix.layout.model_copy(update={"bits": 4}), codes, matrix.scales, None)
