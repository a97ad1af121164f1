"""Picks tokens from logits, exactly, while reading as few of them from the device as it can."""

import math
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Protocol

import numpy as np

from runtime.bundle.plan import STEPS
from runtime.bundle.ports import CANDIDATES
from runtime.engine.scores import NotFinite, Scores, largest
from runtime.errors import DeltaportError
from runtime.generation.constraint import Constraint


@dataclass(frozen=True)
class Sampling:
    """Applied in the order: repetition penalty, bias, the other penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 and -1 keep all."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the reply already holds."""
    seed: int | None = None
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of each token in the prompt or the reply."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the reply holds it."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    """Added to the logits of these tokens."""

    @property
    def repeatable(self) -> bool:
        """Whether the caller may expect the same reply again."""
        return self.temperature == 0 or self.top_k == 1 or self.seed is not None

    def __post_init__(self) -> None:
        for name, valid, allowed in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= -1 and self.top_k % 1 == 0, "a whole number, or 0 or -1 for all"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "more than 0"),
        ):
            if not valid:
                raise DeltaportError(f"{name} must be {allowed}, not {getattr(self, name)}")
        for token, bias in self.logit_bias.items():
            if not (isinstance(token, Integral) and isinstance(bias, Real) and abs(float(bias)) <= 100):
                raise DeltaportError(f"logit_bias must map token ids to -100 to 100, not {token!r} to {bias!r}")


class Processor(Protocol):
    """Changes the logits before a token is drawn."""

    only_lowers: bool
    """If no logit ever rises, a GPU's candidates can spare the rest of the row."""

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        """New logits for the tokens `ids`."""

    def accept(self, token: int) -> None:
        """Learns of each token that is drawn."""


class PresencePenalty:
    def __init__(self, penalty: float, vocabulary: int, present: Iterable[int]) -> None:
        self.only_lowers, self._penalty = penalty >= 0, penalty
        self._penalties = np.zeros(vocabulary, np.float32)
        self._penalties[list(present)] = penalty

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        return logits - self._penalties[ids]

    def accept(self, token: int) -> None:
        self._penalties[token] = self._penalty


class FrequencyPenalty:
    def __init__(self, penalty: float, vocabulary: int, said: list[int]) -> None:
        self.only_lowers, self._penalty = penalty >= 0, np.float32(penalty)
        self._counts = np.bincount(np.array(said, np.int64), minlength=vocabulary).astype(np.float32)

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        return logits - self._penalty * self._counts[ids]

    def accept(self, token: int) -> None:
        self._counts[token] += 1


class LogitBias:
    def __init__(self, biases: Mapping[int, float], vocabulary: int) -> None:
        if outside := [token for token in biases if not 0 <= token < vocabulary]:
            raise DeltaportError(f"logit_bias has the token id {outside[0]}, outside the range 0 to {vocabulary - 1}")
        self.only_lowers, self._biases = max(biases.values()) <= 0, np.zeros(vocabulary, np.float32)
        self._biases[list(biases)] = list(biases.values())

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        return logits + self._biases[ids]

    def accept(self, token: int) -> None:
        pass


class RepetitionPenalty:
    def __init__(self, penalty: float, table_rows: int, seen: Iterable[int]) -> None:
        self.only_lowers, self._penalty = penalty >= 1, penalty
        self._factors = np.ones(table_rows, np.float32)
        self._factors[list(seen)] = penalty

    def __call__(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        factors = self._factors[ids][: len(logits)]
        return np.where(logits < 0, logits * factors, logits / factors)

    def accept(self, token: int) -> None:
        self._factors[token] = self._penalty


class Sampler:
    """Draws one random number a token, so a seed gives the same reply however the logits were computed."""

    def __init__(
        self, sampling: Sampling, vocabulary: int, presence: Iterable[int] = (), processors: Iterable[Processor] = ()
    ) -> None:
        self.sampling, self._processors, self._reply = sampling, list(processors), list(presence)
        self.constraint = next((each for each in self._processors if isinstance(each, Constraint)), None)
        self._processors = [each for each in self._processors if each is not self.constraint]
        self._k = max(0, int(sampling.top_k)) if sampling.temperature else 1
        if sampling.logit_bias:
            self._processors.append(LogitBias(sampling.logit_bias, vocabulary))
        if sampling.frequency_penalty:
            self._processors.append(FrequencyPenalty(sampling.frequency_penalty, vocabulary, self._reply))
        self.predictable = not self._processors and 0 < 2 * self._k <= CANDIDATES and sampling.presence_penalty >= 0
        """Whether a GPU can tell from its candidates and the `plan` what will be picked next, nearly always."""
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        if sampling.presence_penalty:
            self._processors.append(PresencePenalty(sampling.presence_penalty, vocabulary, self._reply))

    @property
    def forced(self) -> list[int]:
        """The next picks, as far as they do not depend on the logits."""
        return self.constraint.forced if self.constraint else []

    @property
    def wants_candidates(self) -> bool:
        """Whether those of a GPU would likely do for the next pick."""
        return not (self.constraint and self.constraint.tight)

    def pick(self, scores: Scores) -> int:
        ids, weights = (np.array(self.forced[:1]), np.ones(1)) if self.forced else self.distribution(scores)
        totals = weights.cumsum(dtype=np.float64)
        token = int(ids[totals.searchsorted(self._random.random() * totals[-1], side="right")])
        for processor in self._processors:
            processor.accept(token)
        if self.constraint:
            self.constraint.accept(token)
        self._reply.append(token)
        return token

    def plan(self) -> dict[str, np.ndarray]:
        """The fields of a GPU's plan, from the next pick on. Its first run is given its token, and draws none."""
        settings = self.sampling
        numbers = {name: getattr(settings, name) for name in ("top_p", "min_p", "presence_penalty")}
        numbers |= {"top_k": self._k, "temperature": settings.temperature or 1}
        return {name: np.array([number]) for name, number in numbers.items()} | {
            "draws": np.append(0, deepcopy(self._random).random(STEPS)),
            "present": np.array([*dict.fromkeys(reversed(self._reply))] if settings.presence_penalty else []),
        }

    def leaning(self, ids: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Some tokens' logits after the penalties, for a guess at what will be picked."""
        return self._processed(ids, logits)

    def distribution(self, scores: Scores) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may come next, with weights in proportion to their probabilities."""
        settings = self.sampling
        ids, logits = self._top_k(scores, self._k)
        if not np.isfinite(peak := logits.max()):
            raise NotFinite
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
        constraint = self.constraint
        spares = scores.packed_best is not None or (constraint and not constraint.tight)  # the row, or the mask
        if constraint and scores.allowed is not None and constraint.exceeds(scores.allowed):
            spares = False  # the device left out tokens that have become possible
        if k and spares and all(processor.only_lowers for processor in self._processors):
            ids, raw = scores.best(max(k, CANDIDATES) if constraint else k)
            for count in (min(2 * k, len(ids)), len(ids)) if constraint else (len(ids),):
                logits = self._processed(ids[:count], raw[:count])
                logits = constraint(ids[:count], logits) if constraint else logits
                order = largest(logits, k)
                if logits[order[-1]] >= raw[count - 1]:  # no other token can beat these
                    return ids[order], logits[order]
        if constraint:
            ids = np.flatnonzero(constraint.mask())  # first, while a GPU is still at work
            logits = self._processed(ids, scores.logits()[ids])
        else:
            logits = self._processed(slice(None), scores.logits())
        order = largest(logits, k) if k else np.arange(len(logits))
        return ids[order] if constraint else order, logits[order]

    def _processed(self, ids: np.ndarray | slice, logits: np.ndarray) -> np.ndarray:
        for processor in self._processors:
            logits = processor(ids, logits)
        return logits
