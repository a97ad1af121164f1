"""Says what this machine can run, and checks a bundle on it: python -m runtime.doctor [DIR]"""

import argparse
import math
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import numpy as np
import psutil

from runtime import selftest
from runtime.adapters import list_adapters
from runtime.bundle import Bundle, Program
from runtime.devices import Cpu, Device, DirectML, device_errors
from runtime.engine import Engine
from runtime.errors import DeltaportError, run_command
from runtime.options import add_model_options, use_utf8
from runtime.providers import checked_context, directml, programs_for

Finding = tuple[bool, str]
"""Whether all is well, and what was found."""

_WHEELS = ("onnxruntime", "onnxruntime-directml", "onnxruntime-gpu")


def installation() -> Iterator[Finding]:
    names = ("deltaport", *_WHEELS, "numpy", "tokenizers")
    versions = {name: found.version for name in names for found in metadata.distributions(name=name)}
    yield True, f"Python {platform.python_version()} on {platform.platform()}"
    yield True, ", ".join(f"{name} {version}" for name, version in versions.items())
    wheels = [name for name in _WHEELS if name in versions]
    wanted = "onnxruntime-directml" if sys.platform == "win32" else "onnxruntime"
    fix = f"Run: pip uninstall -y {' '.join(wheels)}, and then: pip install {wanted}"
    if len(wheels) > 1:
        yield False, f"{' and '.join(wheels)} overwrite each other's files. {fix}"
    elif sys.platform == "win32" and wheels and wheels != [wanted]:
        yield False, f"{wheels[0]} has no DirectML. {fix}"


def hardware() -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    yield True, f"CPU: {psutil.cpu_count(logical=False)} cores, {_gib(memory.available)} of {_gib(memory.total)} free"
    for a in list_adapters():
        sizes = f"{_gib(a.dedicated_bytes)} of its own and {_gib(a.shared_bytes)} shared"
        yield True, f"Adapter {a.index}: {a.name}, driver {a.driver}, {sizes}"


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
    """Tries the device's programs in order, as loading does, but with every graph and without the cached verdict."""
    for name, program in programs_for(device).items():
        needed, room = needed_bytes(device.bundle, program, context), _room(device)
        if needed > room:
            advice = "Lower --context, or build a smaller bundle with --max-size"
            yield (
                False,
                f"{device.name}: needs about {_gib(needed)} at context {context}, but has {_gib(room)}. {advice}",
            )
            return
        yield True, f"{device.name}: needs about {_gib(needed)} at context {context}, and has {_gib(room)}"
        try:
            with device_errors():
                error = selftest.error(Engine(device, program, context), every_width=True)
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


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m runtime.doctor", description="Checks this machine, and a bundle on it."
    )
    add_model_options(parser, optional=True)
    arguments = parser.parse_args()
    use_utf8()
    problems = 0
    for findings in (installation(), hardware(), check_bundle(arguments) if arguments.bundle else ()):
        for well, text in findings:
            print("ok     " if well else "PROBLEM", text, flush=True)
            problems += not well
    sys.exit(min(problems, 1))


if __name__ == "__main__":
    run_command(main)
