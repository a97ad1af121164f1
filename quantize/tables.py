"""The output table and the embedding, which are too large to hold and are quantized a run of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from quantize.feedback import ErrorFeedback
from quantize.formats import Format, QuantizedMatrix
from quantize.groups import Fold
from quantize.layer import relative_error
from quantize.moments import Moments
from quantize.rounding import round_to_nearest
from quantize.scales import fold_scales, search_scales


def calibrate_table(
    sample: Tensor, moments: Moments, folds: Sequence[Fold], form: Format
) -> tuple[Tensor | None, Callable[[Tensor], QuantizedMatrix]]:
    """Finds AWQ's scales for an output table from some of its rows, and folds them, unless plain rounding does better.

    Returns the scales (columns,) if there are any, and what quantizes rows that were multiplied by them.
    """
    plain = partial(round_to_nearest, form=form)
    plain_error = relative_error(sample, plain(sample), moments)
    scales = search_scales([(sample, form)], moments) if folds else sample.new_ones(sample.shape[1])
    moments.rescale(scales)
    feedback, scaled = ErrorFeedback(moments, form), sample * scales
    if plain_error < relative_error(scaled, feedback.quantize(scaled), moments):
        moments.rescale(1 / scales)
        return None, plain
    fold_scales(folds, scales)
    return scales, feedback.quantize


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
