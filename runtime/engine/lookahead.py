"""Lets a fast GPU decode several tokens between two round trips, each of which costs it a third of a token."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from weakref import proxy

import numpy as np

from runtime.bundle.plan import STEPS, plan_layout
from runtime.engine.graphs import Inputs, digits
from runtime.engine.runner import Call, Runner
from runtime.engine.scores import Scores, finite
from runtime.engine.sequence import SIDES, Sequence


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


def leap(runner: Runner, sequence: Sequence, token: int, count: int, sampling: Mapping[str, np.ndarray]) -> Leap:
    """Reads `token` and `count - 1` more, which the device draws by the plan's fields in `sampling`."""
    assert sequence.settled
    assert 0 < count <= STEPS
    graphs, slot, vocabulary = runner.graphs, len(sequence), runner.device.bundle.manifest.vocabulary
    layout = plan_layout(vocabulary)
    given = {"token": [token], "digits": digits(np.array([[slot, slot]]))[0], **sampling}
    plan = np.full(sum(layout.values()), -1, np.float32)
    for name, field in _fields(plan, layout).items():
        values = given.get(name, [])[: len(field)]
        field[: len(values)] = values

    sequence.reserve(slot + count)
    sequence.unsettle(slot)
    side, spare_sides = sequence.side, [side for side in SIDES if side != sequence.side]
    plans = [{"plan": f"plan.{step % 2}", "next_plan": f"plan.{1 - step % 2}"} for step in range(count + 1)]
    graphs.run("advance", 1, routes=plans[0], uploads={"plan": plan[None]})
    for step in range(count):
        graphs.run("body", 1, sequence, (side, side := spare_sides[step % 2]))
        graphs.keep(graphs.run("head", 1, routes={"hidden": "last"})["logits"], f"logits.{step}")
        graphs.run("advance", 1, routes=plans[step + 1])

    done = _fields(runner.device.read(graphs.named[plans[count]["next_plan"]])[0], layout)

    def logits(step: int) -> np.ndarray:
        return graphs.device.read(graphs.named[f"logits.{step}"])[0]

    log = finite(done["log"].reshape(STEPS, -1)[:count][::-1])
    picks = done["present"][1:count][::-1].astype(int).tolist()
    rows = [Scores(cache(partial(logits, step)), vocabulary, best) for step, best in enumerate(log)]
    runner.latest = Leap(proxy(runner), sequence, Inputs([token, *picks], slot), 1, (sequence.side, side), rows)
    return runner.latest


def _fields(plan: np.ndarray, layout: Mapping[str, int]) -> dict[str, np.ndarray]:
    return dict(zip(layout, np.split(plan, np.cumsum(list(layout.values()))[:-1]), strict=True))
