"""The tokens among which the draft layer guesses. The whole head would cost a third of a step."""

from collections.abc import Iterable

import numpy as np

from runtime.bundle import Bundle
from runtime.bundle.ports import COMMON_TOKENS
from runtime.bundle.weights import OUTPUT, Table
from runtime.engine.scores import largest

RARE_TOKENS = 512


class Shortlist:
    """The device scores the first tokens, which a tokenizer has for the commonest. The host adds the text's own."""

    def __init__(self, bundle: Bundle) -> None:
        self._table, self._vocabulary = Table(bundle, OUTPUT), bundle.manifest.vocabulary
        self._ids, self._rows = np.zeros(RARE_TOKENS, np.int64), np.zeros((RARE_TOKENS, self._table.columns), "float32")
        self._noted = 0

    def clear(self) -> None:
        self._noted = 0

    def note(self, tokens: Iterable[int]) -> None:
        """The latest rare tokens take the places of the earliest."""
        rare = [token for token in dict.fromkeys(tokens) if COMMON_TOKENS <= token < self._vocabulary]
        if new := [token for token in rare[-RARE_TOKENS:] if token not in self._ids[: self._noted]]:
            places = (self._noted + np.arange(len(new))) % RARE_TOKENS
            self._table.fill(rows := self._rows[places], new)
            self._ids[places], self._rows[places] = new, rows
            self._noted += len(new)

    def best(self, row: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and logits, from the common tokens' logits followed by the head's input."""
        common, hidden = row[: -self._table.columns], row[-self._table.columns :]
        ids = largest(common[: self._vocabulary], k)
        rare = np.einsum("ij,j->i", self._rows[: self._noted], hidden)  # `@` would wake the threads of BLAS
        return np.append(ids, self._ids[: self._noted]), np.append(common[ids], rare)
