"""Spends a number of bytes where they remove the most error."""

import math
from collections.abc import Mapping

import numpy as np

from quantize.formats import Format

UNITS = 2**16
"""The spare bytes are counted in at most this many units."""
LADDER = (
    Format(4, 128, zeros=False),
    Format(4, 128, zeros=True),
    Format(4, 64, zeros=False),
    Format(4, 64, zeros=True),
    Format(4, 32, zeros=False),
    Format(4, 32, zeros=True),
    Format(4, 16, zeros=True),
    # Never with zero points, which DirectML misreads at 8 bits when a row has an odd number of blocks.
    Format(8, 128, zeros=False),
    Format(8, 64, zeros=False),
    Format(8, 32, zeros=False),
)


def choices(columns: int) -> list[Format]:
    """The formats for a matrix of this width. Padding costs time, so blocks divide it if those of 32 can."""
    return [form for form in LADDER if columns % form.block == 0 or form.block <= 32]


def allocate(
    sizes: Mapping[str, Mapping[Format, int]], costs: Mapping[str, Mapping[Format, float]], budget: int
) -> dict[str, Format]:
    """Picks a format for each matrix, for the least total cost within `budget` bytes, which the smallest must fit.

    This is a multiple-choice knapsack, solved by dynamic programming over the bytes beyond the smallest formats.
    """
    least = {name: min(options.values()) for name, options in sizes.items()}
    plenty = 2 * sum(max(options.values()) for options in sizes.values())  # any more would only coarsen the units
    spare = min(budget, plenty) - sum(least.values())
    unit = spare // UNITS + 1
    totals = np.zeros(spare // unit + 1)  # the least cost of the matrices so far, for each number of units
    picks = []
    for name, options in sizes.items():
        forms = sorted(options, key=options.__getitem__)  # of equal costs, the smaller format wins
        extras = [math.ceil((options[form] - least[name]) / unit) for form in forms]
        trials = np.full((len(forms), len(totals)), np.inf)
        for trial, form, extra in zip(trials, forms, extras, strict=True):
            trial[extra:] = totals[: len(trial[extra:])] + costs[name][form]
        totals = trials.min(0)
        picks.append((name, forms, extras, trials.argmin(0).astype(np.uint8)))

    chosen, units = {}, len(totals) - 1
    for name, forms, extras, best in reversed(picks):
        chosen[name] = forms[best[units]]
        units -= extras[best[units]]
    return {name: chosen[name] for name in sizes}
