"""Tries a device's programs until one computes rightly. As a command, it does so in a process that may crash."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import runtime
from runtime.bundle import Bundle, Record
from runtime.engine import pace, selftest
from runtime.engine.runner import Runner
from runtime.errors import DeltaportError
from runtime.providers.device import Device, Wishes
from runtime.providers.errors import DeviceError, DeviceOverloaded, device_errors
from runtime.providers.table import PROVIDERS
from runtime.receipts import recall, remember

PATIENCE = 900
"""Seconds, after which a trial in another process counts as hung."""


class Attempt(Record):
    program: str
    fault: str | None = None
    error: float | None = None
    """The self-test's, if it came to a finite one."""
    seconds: dict[int, float] = {}
    """The widths to use on a GPU, with the time of a call."""


class Trial(Record):
    attempts: tuple[Attempt, ...] = ()
    fault: str | None = None
    """Why the device cannot be used. If None, the last attempt succeeded."""
    lasting: bool = True
    """Whether the same would happen again."""


def try_here(device: Device, fresh: bool = False) -> Trial:
    """A remembered success stands, unless `fresh` is set. A failure is always tried again."""
    if not fresh and (known := recall(Trial, _identity(device))) and not known.fault:
        return known
    try:
        attempts = tuple(_attempts(device))
        trial = Trial(attempts=attempts, fault=attempts[-1].fault)
    except DeltaportError as error:
        trial = Trial(fault=str(error), lasting=False)
    return _remembered(trial, device)


def try_apart(device: Device, fresh: bool = False) -> Trial:
    """Leaves nothing on the device, and survives a driver that crashes. A failure is remembered too."""
    if not fresh and (known := recall(Trial, _identity(device))):
        return known
    request = json.dumps([str(device.bundle.folder), device.provider, device.adapter.index])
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
        return _remembered(Trial(fault=f"it gave no result in {PATIENCE // 60} minutes"), device)
    if reports := [line for line in child.stdout.splitlines() if line.startswith(b'{"attempts"')]:
        return _remembered(Trial.model_validate_json(reports[-1]), device)
    return _remembered(Trial(fault=f"it crashed when it was tried, with status {child.returncode}"), device)


def _attempts(device: Device) -> Iterator[Attempt]:
    if not device.programs:
        raise DeltaportError(f"the bundle has no graphs for {device.label}. Build it again to get them")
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
            runner.widths = tuple(seconds) or program.widths
            error = selftest.error(runner, sequence)
    except DeviceOverloaded:
        raise  # plainer graphs need no less
    except DeviceError as failure:
        return Attempt(program=name, fault=f"the graphs {name!r} fail: {failure}")
    if error <= selftest.TOLERANCE:
        return Attempt(program=name, error=error, seconds=seconds)
    fault = f"the graphs {name!r} compute wrong logits on {device.adapter.name}"
    return Attempt(program=name, fault=fault, error=error if error < float("inf") else None)


def _identity(device: Device) -> object:
    return [device.bundle.manifest.files, list(device.programs), device.adapter.name, device.software]


def _remembered(trial: Trial, device: Device) -> Trial:
    if trial.lasting:
        remember(trial, _identity(device))
    return trial


if __name__ == "__main__":
    folder, provider, adapter = json.load(sys.stdin)
    print(try_here(PROVIDERS[provider](Bundle.open(folder), Wishes(adapter)), fresh=True).model_dump_json(), flush=True)
