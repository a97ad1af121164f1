"""Stand-ins for the sizes that are known only at run time, and how to tell a number that was computed from one."""

from torch import Tensor

from runtime.errors import DeltaportError

TOKENS, CONTEXT = 16_777_259, 25_165_843
"""Primes, far above any real size."""
_NEAR = 40
"""Less than the distance from `TOKENS` to 2^24."""


def is_dynamic(size: int) -> bool:
    return size > TOKENS // 2


def holds_length(value: object) -> bool:
    """Whether a number in `value` is about a multiple of a stand-in, or the root or the inverse of one.

    Other arithmetic leaves no such mark, and is found when the build runs the graph.
    """
    if isinstance(value, Tensor):
        return not value.is_meta and value.numel() == 1 and holds_length(value.item())
    if isinstance(value, list | tuple):
        return any(map(holds_length, value))
    if not isinstance(value, int | float) or not 0 < abs(value) < 2**48:
        return False
    size = max(abs(value), 1 / abs(value))
    return any(
        length / 2 < each < 2**48 and (each + _NEAR) % length <= 2 * _NEAR
        for each in ([size] if isinstance(value, int) else [size, size * size])
        for length in (TOKENS, CONTEXT)
    )


def length_error(operator: object) -> DeltaportError:
    return DeltaportError(
        f"the model's {operator} needs the number of tokens, or makes a tensor as long as its input. "
        "That length is unknown in a graph: use step.positions"
    )
