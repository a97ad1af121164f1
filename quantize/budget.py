"""Spends a number of bytes where they remove the most error."""

from collections.abc import Mapping

from quantize.formats import Format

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
    """Picks a format for each matrix, for a low total cost within `budget` bytes.

    From the smallest formats up, it takes the change that saves the most per byte, while one fits.
    """
    chosen = {name: min(options, key=options.__getitem__) for name, options in sizes.items()}
    spare = budget - sum(sizes[name][form] for name, form in chosen.items())
    while True:
        changes = [
            (saved / max(extra, 1), extra, name, form)
            for name, current in chosen.items()
            for form, size in sizes[name].items()
            if (extra := size - sizes[name][current]) <= spare
            and (saved := costs[name][current] - costs[name][form]) > 0
        ]
        if not changes:
            return chosen
        _, extra, name, form = max(changes, key=lambda change: change[0])
        chosen[name], spare = form, spare - extra
