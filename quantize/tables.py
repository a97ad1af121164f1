"""The output table and the embedding, which are too large to hold and are quantized a run of rows at a time."""

from collections.abc import Iterable

from torch import Tensor

from quantize.feedback import ErrorFeedback
from quantize.formats import Format, QuantizedMatrix
from quantize.groups import Fold
from quantize.moments import Moments
from quantize.scales import fold_scales, search_scales


def calibrate_table(
    sample: Tensor, moments: Moments, folds: Iterable[Fold], form: Format
) -> tuple[Tensor, ErrorFeedback]:
    """Finds AWQ's scales for an output table from some of its rows, and folds them.

    Returns the scales (columns,), and what quantizes rows that were multiplied by them.
    """
    scales = search_scales([(sample, form)], moments)
    fold_scales(folds, scales)
    moments.rescale(scales)
    return scales, ErrorFeedback(moments, form)


def search_grids(weight: Tensor, form: Format) -> QuantizedMatrix:
    """Quantizes rows that are looked up rather than multiplied: all columns count alike, so only clipping helps."""
    rows, columns = weight.shape
    blocks = form.pad(weight).reshape(-1, form.block)
    found = ErrorFeedback(Moments(form.block, weight.device), form).quantize(blocks)
    codes, scales, zeros = (
        found.codes.reshape(rows, -1, form.block),
        found.scales.view(rows, -1),
        found.zeros.view(rows, -1),
    )
    return QuantizedMatrix(form, columns, codes, scales, zeros)
