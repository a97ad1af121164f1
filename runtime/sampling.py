"""Picks tokens from logits, exactly, while reading as few of them from the device as it can."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from runtime.errors import DeltaportError


@dataclass(frozen=True)
class Sampling:
    """Applied in the order: presence penalty, temperature, top-k, top-p, min-p. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the reply already holds."""
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, allowed in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0 and self.top_k % 1 == 0, "a whole number, or 0 for all"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
        ):
            if not valid:
                raise DeltaportError(f"{name} must be {allowed}, not {getattr(self, name)}")


@dataclass(frozen=True)
class Scores:
    """One row of logits, which may still be on the device."""

    fetch: Callable[[], np.ndarray]
    """Gives the whole row, padding included."""
    vocabulary: int
    packed_best: np.ndarray | None = None
    """If the device chose candidates: their logits, largest first, and then their ids."""

    def best(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and logits of at least the `k` largest, largest first."""
        if self.packed_best is not None and 2 * k <= len(self.packed_best):
            values, ids = self.packed_best.reshape(2, -1)
            return ids.astype(np.int64), values
        logits = self.fetch()[: self.vocabulary]
        ids = largest(logits, k)
        return ids, logits[ids]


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


class Sampler:
    """Draws one random number a token, so a seed gives the same reply however the logits were computed."""

    def __init__(self, sampling: Sampling, vocabulary: int, presence: Iterable[int] = ()) -> None:
        self.sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._penalties = np.zeros(vocabulary, np.float32)
        self._penalties[list(presence)] = sampling.presence_penalty

    def pick(self, scores: Scores) -> int:
        ids, weights = self.distribution(scores)
        totals = weights.cumsum(dtype=np.float64)
        token = int(ids[totals.searchsorted(self._random.random() * totals[-1], side="right")])
        self._penalties[token] = self.sampling.presence_penalty
        return token

    def distribution(self, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may come next, with weights in proportion to their probabilities."""
        settings = self.sampling
        ids, logits = self._top_k(scores, int(settings.top_k) if settings.temperature else 1)
        if not np.isfinite(peak := logits.max()):
            raise DeltaportError("the model computed NaN or infinite logits. Check it with python -m runtime.doctor")
        weights = np.exp((logits - peak) / np.float64(settings.temperature or 1))
        if settings.top_p < 1:
            total = weights.sum()
            # Tokens under this floor weigh too little in all to be in the nucleus, so they need no sorting.
            likely = np.flatnonzero(weights >= (1 - settings.top_p) * total / len(weights) / 2)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            nucleus = order[: weights[order].cumsum().searchsorted(settings.top_p * total) + 1]
            ids, weights = ids[nucleus], weights[nucleus]
        kept = weights >= settings.min_p
        return ids[kept], weights[kept]

    def _top_k(self, scores: Scores, k: int) -> tuple[np.ndarray, np.ndarray]:
        if k and scores.packed_best is not None and self.sampling.presence_penalty >= 0:
            ids, raw = scores.best(k)
            logits = raw - self._penalties[ids]
            order = largest(logits, k)
            if logits[order[-1]] >= raw[-1]:  # no token outside the candidates can beat these
                return ids[order], logits[order]
        logits = scores.fetch()[: scores.vocabulary]
        if self.sampling.presence_penalty:
            logits = logits - self._penalties
        ids = largest(logits, k) if k else np.arange(len(logits))
        return ids, logits[ids]
