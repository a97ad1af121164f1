"""Lets a fast GPU decode several tokens between two round trips, each of which costs it a third of a token."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from weakref import proxy

import numpy as np

from runtime.bundle import Role
from runtime.bundle.plan import STEPS, plan_layout
from runtime.bundle.ports import BANNED
from runtime.engine.graphs import Graphs, Inputs, digits
from runtime.engine.runner import LAST, Call, Runner
from runtime.engine.scores import Scores, finite
from runtime.engine.sequence import SIDES, Sequence
from runtime.providers.device import Buffer


@dataclass(frozen=True, eq=False)
class Leap(Call):
    """Single tokens in a row. After the first, they are the device's own picks, which the caller must check."""

    rows: list[Scores]

    @property
    def divisible(self) -> bool:
        return True

    def all_scores(self, candidates: bool = True) -> list[Scores]:
        return self.rows

    def commit(self, count: int) -> None:
        """Only the first and the last state are kept, so fewer than all tokens are read again."""
        self.sequence.unsettle(self.inputs.slot)
        if count == len(self.inputs) or not self.sequence.recurrent:
            self.sequence.settle(self.inputs.keys[:count], self.sides[1])
            return
        self.sequence.settle([], self.sides[0])
        for token in self.inputs.keys[:count]:
            self.runner.read(self.sequence, [token])


class Lookahead:
    """Leaps in a row. One that starts with the device's last draw goes on with the feed and the plan that it left."""

    def __init__(self, runner: Runner, sequence: Sequence, plan: Callable[[], Mapping[str, np.ndarray]]) -> None:
        """`plan` gives the sampler's fields of a plan, from its next pick on."""
        self._runner, self._graphs, self._sequence, self._plan = runner, runner.graphs, sequence, plan
        self._vocabulary = runner.vocabulary
        layout = plan_layout(self._vocabulary)
        ends = accumulate(layout.values())
        self._fields = {name: slice(end - size, end) for (name, size), end in zip(layout.items(), ends, strict=True)}
        self.drawn: list[int] = []
        """What the device drew after each token of the latest leap."""
        self._latest: Leap | None = None
        self._steps = 0
        """Since the plan was uploaded."""
        self._queued: int | None = None
        """The side that the first step of the next leap is writing."""

    def leap(self, token: int, count: int, allowed: np.ndarray | None = None) -> Leap:
        """Reads `token` and `count - 1` more, which the device draws among the `allowed`."""
        sequence = self._sequence
        assert sequence.settled
        assert 0 < count <= STEPS
        slot, start, follows = len(sequence), sequence.side, self._follows(token)
        queued, self._queued = self._queued if follows else None, None
        sequence.reserve(slot + count)
        sequence.unsettle(slot)
        if not follows or self._steps + count > STEPS:
            self._upload(token, slot)

        head, routes = self._head(allowed)
        side, spare_sides = start, sorted(set(SIDES) - {start}, key=lambda side: (side != queued, side))
        for step in range(count):
            sides = side, (side := spare_sides[step % 2])
            if step or queued is None:
                self._graphs.run(sequence.body(1), 1, sequence, sides)
            self._graphs.keep(self._graphs.run(head, 1, routes=routes)["logits"], f"logits.{step}")
            self._steps += 1
            plan = self._advance()

        rows = self._read(plan, count, allowed)
        inputs = Inputs([token, *self.drawn[:-1]], slot)
        self._runner.latest = self._latest = Leap(proxy(self._runner), sequence, inputs, 1, (start, side), rows)
        return self._latest

    def queue(self) -> None:
        """Starts on the last draw of the latest leap, so that the GPU has work while the host checks them all."""
        assert self._latest
        [self._queued] = set(SIDES) - set(self._latest.sides)
        self._graphs.run(self._sequence.body(1), 1, self._sequence, (self._latest.sides[1], self._queued))

    def _follows(self, token: int) -> bool:
        if not self._latest or self._latest is not self._runner.latest:
            return False
        return token == self.drawn[-1] and len(self._sequence) == self._latest.inputs.slot + len(self.drawn)

    def _upload(self, token: int, slot: int) -> None:
        given = {
            "token": [token],
            "digits": digits(np.array([[slot, *self._sequence.positions(slot)]]))[0],
            **self._plan(),
        }
        plan = np.full(self._fields["log"].stop, -1, np.float32)
        for name, values in given.items():
            field = plan[self._fields[name]]
            field[: len(values)] = values[: len(field)]
        self._steps = 0
        self._advance(plan=plan[None])

    def _head(self, allowed: np.ndarray | None) -> tuple[Role, dict[str, str]]:
        if allowed is None:
            return "head", LAST
        self._graphs.recall(np.packbits(~allowed[: self._vocabulary]), "mask")
        return "sieve", LAST | {"banned": "mask"}

    def _read(self, plan: Buffer, count: int, allowed: np.ndarray | None) -> list[Scores]:
        done = self._graphs.device.read(plan)[0]
        log = finite(done[self._fields["log"]].reshape(STEPS, -1)[:count][::-1])
        log = np.where(log < BANNED / 2, -np.inf, log)
        self.drawn = done[self._fields["present"]][:count][::-1].astype(int).tolist()
        fetches = (cache(partial(_row, self._graphs, step)) for step in range(count))
        return [Scores(fetch, self._vocabulary, best, allowed) for fetch, best in zip(fetches, log, strict=True)]

    def _advance(self, **uploads: np.ndarray) -> Buffer:
        routes = {"plan": f"plan.{self._steps % 2}", "next_plan": f"plan.{1 - self._steps % 2}"}
        return self._graphs.run("advance", 1, routes=routes, uploads=uploads)["next_plan"]


def _row(graphs: Graphs, step: int) -> np.ndarray:
    return graphs.device.read(graphs.named[f"logits.{step}"])[0]
