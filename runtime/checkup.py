"""The doctor's examination of a bundle: whether it fits each device, and computes rightly there."""

import argparse
import math
import sys
from collections.abc import Iterator

import numpy as np
import psutil

from runtime import selftest
from runtime.bundle import Bundle, Program
from runtime.devices import Cpu, Device, DirectML, device_errors
from runtime.engine import Engine
from runtime.errors import DeltaportError
from runtime.machine import Finding, gib
from runtime.providers import checked_context, directml, programs_for


def needed_bytes(bundle: Bundle, program: Program, context: int) -> int:
    """Weights, two sets of states, full caches, and an allowance for activations and scratch memory."""
    tensors = bundle.manifest.tensors
    weights = sum(tensor.nbytes for name, tensor in tensors.items() if not name.startswith("embedding."))
    states = sum(
        math.prod(state.sized(context)) * np.dtype(state.dtype).itemsize * (1 if state.is_cache else 2)
        for state in program.states.values()
    )
    return int(1.15 * weights) + states + 2**28


def check_device(device: Device, context: int) -> Iterator[Finding]:
    """Tries the device's programs in order, as loading does, but without the remembered verdict."""
    for name, program in programs_for(device).items():
        needed, room = needed_bytes(device.bundle, program, context), _room(device)
        if needed > room:
            advice = "Lower --context, or build a smaller bundle with --max-size"
            yield (
                False,
                f"{device.name}: needs about {gib(needed)} at context {context}, but has {gib(room)}. {advice}",
            )
            return
        yield True, f"{device.name}: needs about {gib(needed)} at context {context}, and has {gib(room)}"
        try:
            with device_errors():
                error = selftest.error(Engine(device, program, context))
        except DeltaportError as failure:
            yield False, f"{device.name}: the graphs {name!r} fail: {failure}"
        else:
            sound = error <= selftest.TOLERANCE
            verdict = "match" if sound else "do NOT match"
            yield (
                sound,
                f"{device.name}: logits of the graphs {name!r} {verdict} the build's (relative error {error:.4f})",
            )
            if sound:
                return
        device.close()


def check_bundle(arguments: argparse.Namespace) -> Iterator[Finding]:
    bundle = Bundle.open(arguments.bundle)
    context = checked_context(bundle, arguments.context)
    yield (
        True,
        f"Bundle: {bundle.manifest.name} ({bundle.manifest.architecture}), format {bundle.manifest.format_version}",
    )
    if arguments.provider != "cpu":
        try:
            yield from check_device(directml(bundle, arguments.adapter), context)
        except DeltaportError as error:
            expected = arguments.provider == "auto" and sys.platform != "win32"
            yield expected, f"DirectML: {error}"
    if arguments.provider != "dml":
        yield from check_device(Cpu(bundle, arguments.threads), context)


def _room(device: Device) -> int:
    if isinstance(device, DirectML):
        return device.adapter.dedicated_bytes + device.adapter.shared_bytes
    return psutil.virtual_memory().available
