"""Guesses the next tokens with the model's draft layer."""

from collections.abc import Callable, Mapping

import numpy as np

from runtime.engine.graphs import Inputs
from runtime.engine.runner import LAST, Call, Runner
from runtime.engine.scores import finite, largest
from runtime.engine.sequence import Sequence
from runtime.engine.shortlist import Shortlist
from runtime.providers.device import Buffer

Leaning = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""What the sampler would make of some tokens' ids and logits."""
_CONTENDERS = 16


class Drafter:
    """The layer reads each hidden state with the token after it, and predicts one token further."""

    def __init__(self, runner: Runner, sequence: Sequence) -> None:
        self.runner, self.sequence = runner, sequence
        self._shortlist = Shortlist(runner.device.bundle) if runner.program.graph("shortlist") else None
        self._slot = 0
        self._row, self._other_row = "guess.0", "guess.1"
        """The layer's latest output, and where the next goes: a graph cannot write what it reads."""

    def start(self) -> None:
        """Before a reply, whose guesses must depend on its own text alone."""
        if self._shortlist:
            self._shortlist.clear()
            self._shortlist.note(self.sequence.keys)

    def read(self, call: Call, *unread: int) -> None:
        """Shows the layer what was committed of `call`, and the tokens after that. All but the last were in a leaf."""
        self._slot, self._row, self._other_row = call.inputs.slot, "guess.0", "guess.1"
        committed, path = self.sequence.keys[self._slot :], np.arange(call.width, dtype=np.int32)
        if len(unread) > 1 and (leaf := call.inputs.after(len(committed) - 1, unread[0])):
            path[len(committed)] = leaf
        if "last" not in self._run([*committed[1:], *unread], call.width, call.hidden, path=path):
            self._slot -= 1  # a graph for prompts has only filled the caches
            self._run([*unread], 1, LAST)

    def follow(self, call: Call, *unread: int) -> None:
        """The same within a reply, whose tokens may be guessed again."""
        self.read(call, *unread)
        if self._shortlist:
            self._shortlist.note([*self.sequence.keys[call.inputs.slot + 1 :], *unread])

    def guess(self, leaning: Leaning = lambda _, logits: logits) -> list[tuple[int, float]]:
        """The layer's choices for the token after those it has seen, best first, and about how likely it finds each."""
        routes = {"hidden": self._row}
        if self._shortlist:
            row = self.runner.device.read(self.runner.graphs.run("shortlist", 1, routes=routes)["shortlist"])
            ids, logits = self._shortlist.best(finite(row[0]), _CONTENDERS)
        else:
            ids, logits = self.runner.head(1, routes)[0].best(_CONTENDERS)
        logits = leaning(ids, logits)
        best, weights = largest(logits, _CONTENDERS), np.exp(logits - logits.max())
        return list(zip(ids[best].tolist(), (weights[best] / weights.sum()).tolist(), strict=True))

    def follow_guess(self, token: int) -> None:
        self._row, self._other_row = self._other_row, self._row
        self._run([token], 1, {"hidden": self._other_row})

    def _run(
        self, tokens: list[int], width: int, hidden: dict[str, str], **uploads: np.ndarray
    ) -> Mapping[str, Buffer]:
        placed = self.sequence.keys[self._slot : self._slot + len(tokens)]  # a row stands where its hidden state does
        uploads |= self.runner.feed(self.sequence, Inputs(tokens, self._slot), width, placed)
        routes = hidden | {"last": self._row}
        self._slot += len(tokens)
        return self.runner.graphs.run("draft", width, self.sequence, routes=routes, uploads=uploads)
