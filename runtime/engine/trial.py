"""Tries a device's programs until one computes rightly. As a command, it does so in a process that may crash."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import runtime
from runtime.bundle import Bundle, Record
from runtime.engine import pace, selftest
from runtime.engine.expected import TOLERANCE
from runtime.engine.runner import Runner
from runtime.engine.scores import NotFinite
from runtime.errors import DeltaportError
from runtime.providers.cpu import Cpu
from runtime.providers.device import Device, Wishes
from runtime.providers.errors import DeviceError, DeviceOverloaded, device_errors
from runtime.providers.table import PROVIDERS
from runtime.receipts import recall, remember

PATIENCE = 900
"""Seconds, after which a trial in another process counts as hung."""
_BUSY = 2
"""A GPU that was this many times slower in an earlier trial was busy then."""
NO_GRAPHS = "the bundle has no graphs for it. Build it again to get them"


class Attempt(Record):
    program: str
    fault: str | None = None
    error: float | None = None
    """The self-test's, if it came to a finite one."""
    seconds: dict[int, float] = {}
    """The widths to use on a GPU, with the time of a call."""
    costs: pace.Costs | None = pace.Costs()
    """None if they were not timed, because the load was not to speculate."""


class Trial(Record):
    attempts: tuple[Attempt, ...] = ()
    fault: str | None = None
    """Why the device cannot be used. If None, the last attempt succeeded."""
    lasting: bool = True
    """Whether the same would happen again."""

    def confirms(self, earlier: Trial) -> bool:
        """Then the earlier one stands, because other times would cut calls elsewhere, and so change replies."""
        if self.fault or earlier.fault:
            return False
        new, old = self.attempts[-1], earlier.attempts[-1]
        return new.program == old.program and old.seconds.get(1, 0) <= _BUSY * new.seconds.get(1, 0)

    @property
    def lacks_costs(self) -> bool:
        return not self.fault and self.attempts[-1].costs is None

    def with_costs_of(self, other: Trial) -> Trial:
        passed = self.attempts[-1].model_copy(update={"costs": other.attempts[-1].costs})
        return Trial(attempts=(*self.attempts[:-1], passed))


def try_device(device: Device, trust: Literal["nothing", "success", "all"]) -> Trial:
    """Tries the device, unless a trial of the kind to `trust` is remembered.

    A GPU is tried in a process of its own, which leaves nothing on it, and which its driver may crash.
    """
    if not device.programs:
        return Trial(fault=NO_GRAPHS)
    identity: list[object] = [device.bundle.manifest.files, list(device.programs), device.adapter.name, device.software]
    identity += [device.records(1), *Attempt.model_fields]
    known = recall(Trial, identity)
    incomplete = known and known.lacks_costs and device.wishes.speculate
    if known and not incomplete and (trust == "all" or (trust == "success" and not known.fault)):
        return known
    trial = _try_here(device) if isinstance(device, Cpu) else _try_apart(device)
    if known and trial.confirms(known):
        if not incomplete:
            return trial
        trial = known.with_costs_of(trial)
    if trial.lasting:
        remember(trial, identity)
    return trial


def _try_here(device: Device) -> Trial:
    try:
        attempts = tuple(_attempts(device))
    except DeltaportError as error:
        return Trial(fault=str(error), lasting=not isinstance(error, DeviceOverloaded))
    return Trial(attempts=attempts, fault=attempts[-1].fault)


def _try_apart(device: Device) -> Trial:
    request = json.dumps([str(device.bundle.folder), device.provider, device.adapter.index, device.wishes.speculate])
    # This process's search path, without the working folder in front of it.
    paths = [str(Path(runtime.__file__).parents[1]), *filter(None, sys.path)]
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request.encode(),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return Trial(fault=f"it gave no result in {PATIENCE // 60} minutes")
    if reports := [line for line in child.stdout.splitlines() if line.startswith(b'{"attempts"')]:
        return Trial.model_validate_json(reports[-1])
    last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Trial(fault=f"it crashed when it was tried, with status {child.returncode} {last_words}".strip())


def _attempts(device: Device) -> Iterator[Attempt]:
    for name in device.programs:
        yield (attempt := _attempt(device, name))
        if not attempt.fault:
            return
        device.close()


def _attempt(device: Device, name: str) -> Attempt:
    program = device.programs[name]
    try:
        with device_errors():
            runner = Runner(device, program)
            sequence = runner.start(selftest.CONTEXT)
            seconds = pace.measure(runner, sequence) if program.padded else {}
            runner.seconds = seconds or runner.seconds
            error = selftest.error(runner, sequence)
            costs = None if program.speculates else pace.Costs()
            if error <= TOLERANCE and program.speculates and device.wishes.speculate:
                costs = pace.measure_costs(runner, sequence)
    except DeviceOverloaded:
        raise  # plainer graphs need no less
    except NotFinite:
        return Attempt(program=name, fault=f"the graphs {name!r} compute NaN or infinite logits")
    except DeviceError as failure:
        return Attempt(program=name, fault=f"the graphs {name!r} fail: {failure}")
    if error <= TOLERANCE:
        return Attempt(program=name, error=error, seconds=seconds, costs=costs)
    fault = f"the graphs {name!r} compute wrong logits on {device.adapter.name}"
    return Attempt(program=name, fault=fault, error=error if error < float("inf") else None)


if __name__ == "__main__":
    folder, provider, adapter, speculate = json.load(sys.stdin)
    tried = PROVIDERS[provider](Bundle.open(folder), Wishes(adapter, speculate=speculate))
    print(_try_here(tried).model_dump_json(), flush=True)
