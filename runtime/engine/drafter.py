"""Guesses the next tokens with the model's draft layer."""

from collections.abc import Callable, Mapping

import numpy as np

from runtime.engine.graphs import Inputs
from runtime.engine.runner import LAST, Call, Runner
from runtime.engine.scores import finite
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

    def read(self, call: Call, token: int) -> None:
        """Shows the layer what was committed of `call`, and the `token` that comes after."""
        self._slot, self._row, self._other_row = call.inputs.slot, "guess.0", "guess.1"
        if "last" not in self._run([*self.sequence.keys[self._slot + 1 :], token], call.width, call.hidden):
            self._slot -= 1  # a graph for prompts has only filled the caches
            self._run([token], 1, LAST)

    def follow(self, call: Call, token: int) -> None:
        """The same within a reply, whose tokens may be guessed again."""
        self.read(call, token)
        if self._shortlist:
            self._shortlist.note([*self.sequence.keys[call.inputs.slot + 1 :], token])

    def guess(self, leaning: Leaning = lambda _, logits: logits) -> tuple[int, float]:
        """The layer's choice for the token after those it has seen, and about how likely it finds it."""
        routes = {"hidden": self._row}
        if self._shortlist:
            row = self.runner.device.read(self.runner.graphs.run("shortlist", 1, routes=routes)["shortlist"])
            ids, logits = self._shortlist.best(finite(row[0]), _CONTENDERS)
        else:
            ids, logits = self.runner.head(1, routes)[0].best(_CONTENDERS)
        logits = leaning(ids, logits)
        return int(ids[logits.argmax()]), float(1 / np.exp(logits - logits.max()).sum())

    def follow_guess(self, token: int) -> None:
        self._row, self._other_row = self._other_row, self._row
        self._run([token], 1, {"hidden": self._other_row})

    def _run(self, tokens: list[int], width: int, hidden: dict[str, str]) -> Mapping[str, Buffer]:
        uploads, routes = self.runner.feed(Inputs(tokens, self._slot), width), hidden | {"last": self._row}
        self._slot += len(tokens)
        return self.runner.graphs.run("draft", width, self.sequence, routes=routes, uploads=uploads)
