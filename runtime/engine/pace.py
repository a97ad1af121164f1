"""Times a device's calls, once: how wide they may be, and what guessing costs. No later choice reads a clock."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter
from timeit import repeat

import numpy as np

from runtime.bundle import Record
from runtime.bundle.plan import STEPS
from runtime.bundle.ports import VERIFY_WIDTH
from runtime.engine.drafter import Drafter
from runtime.engine.graphs import Inputs
from runtime.engine.lookahead import Lookahead
from runtime.engine.runner import Runner
from runtime.engine.sequence import Sequence
from runtime.providers.errors import DeviceOverloaded, device_errors

LONGEST_CALL = 0.6
"""In seconds, from an empty state. It leaves room for attention to slow a call down threefold."""
LONGEST_TRY = 1.5
"""Of a first call at its very slowest. Windows resets a GPU after 2 s."""
SHORT_PROMPT = 64
"""The one width for prompts that is used beside the widest. On DirectML each costs a compilation, and its memory."""
_GUESSES = 11
_CPU_WIDTHS = 1, 2, 3, 4, VERIFY_WIDTH


class Costs(Record):
    """In plain decoding steps. The defaults stand where nothing was timed."""

    calls: dict[int, float] = {1: 1.0, VERIFY_WIDTH: 4.0}
    """Of verifying that many tokens."""
    guess: float = 0.2
    """Of one guess of the draft layer."""
    leap: float = 1.0
    """Of a token in a leap."""

    def call(self, width: int) -> float:
        return float(np.interp(width, list(self.calls), list(self.calls.values())))


def measure(runner: Runner, sequence: Sequence) -> dict[int, float]:
    """The widths to use, with the seconds that a call of each takes.

    Each step goes to the widest that promises to be short. One that is not, or that the memory has no room for, rules
    out all wider ones.
    """
    widths = runner.program.widths
    widest = min((width for width in widths if width >= VERIFY_WIDTH), default=widths[-1])
    seconds = {width: time_call(runner, sequence, width) for width in widths if width <= widest}
    while safe := [width for width in widths if width > widest and _promising(seconds, width)]:
        wider = SHORT_PROMPT if SHORT_PROMPT in safe else safe[-1]
        if widest > VERIFY_WIDTH:
            sequence.unbind(widest)  # its scratch memory is better spent on the wider call
        time = math.inf
        with suppress(DeviceOverloaded), device_errors():
            time = time_call(runner, sequence, wider)
        if time > LONGEST_CALL:
            sequence.unbind(wider)
            widths = tuple(width for width in widths if width < wider)
            continue
        seconds = {width: time for width, time in seconds.items() if width <= SHORT_PROMPT} | {wider: time}
        widest = wider
    for width in (width for width in seconds if width < VERIFY_WIDTH):  # at first the driver was busy with the upload
        seconds[width] = min(seconds[width], time_call(runner, sequence, width))
    return seconds


def _promising(seconds: dict[int, float], width: int) -> bool:
    """A call's time most likely follows the line through the two widest so far. At worst it grows in proportion.

    Narrow calls may use other kernels than prompts do, so a short prompt is tried whatever their line says.
    """
    *_, (before, earlier), (last, time) = [(0, 0.0), *seconds.items()]
    likely = time + max(0, time - earlier) / (last - before) * (width - last)
    return (likely <= LONGEST_CALL or width == SHORT_PROMPT) and time * width / last <= LONGEST_TRY


def time_call(runner: Runner, sequence: Sequence, width: int) -> float:
    tokens = _tokens(runner, width)
    return _least_time(runner, sequence, lambda: runner.read(sequence, tokens).scores())


def measure_costs(runner: Runner, sequence: Sequence) -> Costs:
    def step(width: int) -> None:
        call = runner.forward(sequence, Inputs(_tokens(runner, width), 0))
        for scores in call.all_scores():
            scores.best(1)
        call.commit(max(1, width - 1))

    program, time = runner.program, partial(_least_time, runner, sequence)
    widths = [width for width in (runner.widths if program.padded else _CPU_WIDTHS) if width <= VERIFY_WIDTH]
    rounds = [{width: time(partial(step, width)) for width in widths} for _ in range(2)]  # a driver can stall for long
    seconds = {width: min(each[width] for each in rounds) for width in widths}
    costs = Costs(calls={width: max(1, each / seconds[1]) for width, each in seconds.items()}).model_dump()
    if program.graph("draft"):
        costs["guess"] = _guess_seconds(runner, sequence) / seconds[1]
    if runner.leaps:
        leap = time(lambda: Lookahead(runner, sequence, dict).leap(0, STEPS // 2))
        costs["leap"] = min(1, leap / (STEPS // 2) / seconds[1])
    return Costs(**costs)


def _guess_seconds(runner: Runner, sequence: Sequence) -> float:
    """The median of a chain of guesses, whose first ones compile and record."""
    drafter = Drafter(runner, sequence)
    runner.rewind(sequence, 0)
    drafter.follow(runner.read(sequence, [0]), 0)
    return median(repeat(lambda: drafter.follow_guess(drafter.guess()[0][0]), number=1, repeat=_GUESSES))


def _tokens(runner: Runner, count: int) -> list[int]:
    return [index % runner.vocabulary for index in range(count)]


def _least_time(runner: Runner, sequence: Sequence, work: Callable[[], object]) -> float:
    """Of several runs from an empty state. The first compiles and records, and short work is cheap to repeat."""
    times = list[float]()
    while len(times) < 2 or (len(times) < 12 and sum(times[1:]) < 0.2):
        runner.rewind(sequence, 0)
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return min(times)
