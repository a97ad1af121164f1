"""Guesses the next tokens with the model's draft layer."""

import numpy as np

from runtime.engine.graphs import Inputs
from runtime.engine.runner import Call, Runner
from runtime.engine.scores import finite
from runtime.engine.sequence import Sequence


class Drafter:
    """The layer reads each hidden state with the token after it, and predicts one token further."""

    def __init__(self, runner: Runner, sequence: Sequence) -> None:
        self.runner, self.sequence = runner, sequence
        self._slot = 0
        self._row, self._other_row = "guess.0", "guess.1"
        """The layer's latest output, and where the next goes: a graph cannot write what it reads."""

    def follow(self, call: Call, token: int) -> None:
        """Shows the layer what was committed of `call`, and the `token` that comes after."""
        self._slot, self._row, self._other_row = call.inputs.slot, "guess.0", "guess.1"
        self._run([*self.sequence.keys[self._slot + 1 :], token], call.width, call.hidden)

    def guess(self) -> tuple[int, float]:
        """The layer's choice for the token after those it has seen, and about how likely it finds it."""
        if self.runner.program.graph("guess"):
            buffers = self.runner.graphs.run("guess", 1, routes={"hidden": self._row})
            token, chance = finite(self.runner.device.read(buffers["best"]))[0]
            return int(token), float(chance)
        ids, logits = self.runner.head(1, {"hidden": self._row})[0].best(16)
        return int(ids[0]), float(1 / np.exp(logits - logits[0]).sum())

    def follow_guess(self, token: int) -> None:
        self._row, self._other_row = self._other_row, self._row
        self._run([token], 1, {"hidden": self._other_row})

    def _run(self, tokens: list[int], width: int, hidden: dict[str, str]) -> None:
        uploads = self.runner.feed(Inputs(tokens, self._slot), width)
        self.runner.graphs.run("draft", width, self.sequence, routes=hidden | {"last": self._row}, uploads=uploads)
        self._slot += len(tokens)
