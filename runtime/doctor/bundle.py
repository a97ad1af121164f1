"""The doctor's examination of a bundle: whether it is whole, fits each device, and computes rightly there."""

import argparse
import sys
from collections.abc import Iterator

from runtime.bundle import Bundle
from runtime.doctor.machine import Finding, gib
from runtime.engine.choice import AUTO, Speed, check_context, find_gpu
from runtime.engine.memory import default_context, needed_bytes
from runtime.engine.sight import sound_tower
from runtime.engine.trial import try_device
from runtime.errors import DeltaportError
from runtime.providers.adapters import usable_bytes
from runtime.providers.cpu import Cpu
from runtime.providers.device import Device, Wishes
from runtime.providers.directml import DirectML
from runtime.providers.table import PROVIDERS


def check_device(device: Device, context: int | None) -> Iterator[Finding]:
    """Tries the device as a first load does. Later loads go by this trial, unless it confirms the earlier one."""
    place = device.adapter.name if isinstance(device, Cpu) else f"{device.label} on {device.adapter.name}"
    if program := next(iter(device.programs.values()), None):
        context = context or default_context(device, program)
        needed = needed_bytes(device.bundle.manifest, program, context)
        room = usable_bytes(device.adapter)
        need = f"{place}: needs about {gib(needed)} at context {context}"
        if needed > room:
            yield False, f"{need}, but has {gib(room)}. Lower --context, or build a smaller bundle with --max-size"
            return
        yield True, f"{need}, and has {gib(room)}"
    trial = try_device(device, trust="nothing")
    for attempt in trial.attempts:
        verdict = f"logits of the graphs {attempt.program!r} {'do NOT match' if attempt.fault else 'match'} the build's"
        text = attempt.fault if attempt.error is None else f"{verdict} (relative error {attempt.error:.4f})"
        yield not attempt.fault, f"{place}: {text}"
    if not trial.attempts:
        yield False, f"{place}: {trial.fault}"
    elif seconds := trial.attempts[-1].seconds:
        yield True, f"{place}: {Speed.of(trial)}, in calls of up to {max(seconds)} tokens"
    if device.bundle.manifest.vision and not trial.fault:
        try:
            _, error = sound_tower(device, device.programs[trial.attempts[-1].program], trust=False)
            yield True, f"{place}: the vision tower's embeddings match the build's (relative error {error:.4f})"
        except DeltaportError as fault:
            yield False, f"{place}: {fault}"
        device.close()


def check_bundle(arguments: argparse.Namespace) -> Iterator[Finding]:
    bundle = Bundle.open(arguments.bundle, fresh=True)
    check_context(bundle, context := arguments.context)
    manifest = bundle.manifest
    yield True, f"Bundle: {manifest.name} ({manifest.architecture}), format {manifest.format_version}"
    wishes, named = Wishes(arguments.adapter, arguments.threads), arguments.provider != AUTO
    for kind in [PROVIDERS[arguments.provider]] if named else PROVIDERS.values():
        try:
            device = kind(bundle, wishes) if named or kind is Cpu else find_gpu(kind, bundle, wishes)
        except DeltaportError as error:
            expected = named or (kind is DirectML and sys.platform == "win32")
            yield not expected, f"{kind.label}: {error}"
        else:
            yield from check_device(device, context)
