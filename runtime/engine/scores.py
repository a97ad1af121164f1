"""Rows of logits, which leave the device only as far as they are needed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime.errors import DeltaportError


class NotFinite(DeltaportError):
    def __init__(self) -> None:
        super().__init__("the model computed NaN or infinite logits. Check it with deltaport doctor")


def finite(array: np.ndarray) -> np.ndarray:
    """What a GPU gave. An activation that overflowed anywhere in the model shows here."""
    if not np.isfinite(array).all():
        raise NotFinite
    return array


@dataclass(frozen=True)
class Scores:
    """One row of logits, which may still be on the device."""

    fetch: Callable[[], np.ndarray]
    """Gives the whole row, padding included."""
    vocabulary: int
    packed_best: np.ndarray | None = None
    """If the device chose candidates: their logits, largest first, and then their ids."""
    allowed: np.ndarray | None = None
    """If it chose them under a constraint: which tokens that allowed. The others count as minus infinity there."""

    def logits(self) -> np.ndarray:
        """The row without its padding."""
        return self.fetch()[: self.vocabulary]

    def best(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and logits of at least the `k` largest, largest first. They may leave out what is not `allowed`."""
        if self.packed_best is not None and 2 * k <= len(self.packed_best):
            values, ids = self.packed_best.reshape(2, -1)
            return ids.astype(np.int64), values
        logits = self.logits()
        ids = largest(logits, k)
        return ids, logits[ids]

    def logprob(self, token: int) -> float:
        """As the model gave it, before any sampling setting."""
        logits = self.logits()
        shifted = logits - logits.max()
        return float(shifted[token] - np.log(np.exp(shifted).sum()))


def largest(values: np.ndarray, k: int) -> np.ndarray:
    """The indices of the `k` largest values, largest first."""
    if k == 1:
        return values.argmax(0, keepdims=True)
    groups = max(4 * k, 1024)
    if len(values) < 2 * groups:
        return np.argsort(-values, kind="stable")[:k]
    # The k-th largest of the groups' maxima is a floor for the k largest values, and few others reach it.
    maxima = values[: len(values) // groups * groups].reshape(-1, groups).max(0)
    ids = np.flatnonzero(~(values < np.partition(maxima, -k)[-k]))
    return ids[np.argsort(-values[ids], kind="stable")[:k]]
