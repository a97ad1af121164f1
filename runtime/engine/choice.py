"""Chooses the device and the program to run, and says why."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

from runtime.bundle import Bundle
from runtime.engine import selftest
from runtime.engine.expected import TOLERANCE
from runtime.engine.memory import default_context, longest_context
from runtime.engine.pace import Costs
from runtime.engine.runner import LAST, Runner
from runtime.engine.sequence import Sequence
from runtime.engine.trial import NO_GRAPHS, Trial, try_device
from runtime.errors import DeltaportError
from runtime.providers.cpu import Cpu
from runtime.providers.device import Device, Wishes
from runtime.providers.errors import device_errors
from runtime.providers.table import GPUS, PROVIDERS

AUTO = "auto"
TYPICAL_PROMPT, TYPICAL_REPLY = 512, 256
"""The turn, in tokens, by whose time providers are compared."""


@dataclass(frozen=True)
class Engine:
    """A program that has passed the self-test, loaded on its device."""

    runner: Runner
    sequence: Sequence
    notes: list[str]
    """What the user must be told about it."""
    costs: Costs = field(default_factory=Costs)


@dataclass(frozen=True, order=True)
class Speed:
    turn_seconds: float
    prefill: float
    decode: float

    @classmethod
    def of(cls, trial: Trial) -> Speed:
        seconds = trial.attempts[-1].seconds
        prefill, decode = max(seconds) / seconds[max(seconds)], 1 / seconds[1]
        return cls(TYPICAL_PROMPT / prefill + TYPICAL_REPLY / decode, prefill, decode)

    def __str__(self) -> str:
        return f"reads {self.prefill:,.0f} and writes {self.decode:,.1f} tokens a second"


def open_engine(bundle: Bundle, provider: str, context: int | None, wishes: Wishes) -> Engine:
    if provider not in (AUTO, *PROVIDERS):
        raise DeltaportError(f"provider must be one of {', '.join([AUTO, *PROVIDERS])}, not {provider!r}")
    if provider == Cpu.provider and wishes.adapter is not None:
        raise DeltaportError("an adapter can be chosen only for a GPU, not with provider cpu")
    if wishes.threads is not None and not 1 <= wishes.threads <= 1024:
        raise DeltaportError(f"threads must be between 1 and 1024, not {wishes.threads}")
    check_context(bundle, context)
    with PROVIDERS.get(provider, Device).exclusive:
        if provider == AUTO:
            return _fastest(bundle, context, wishes)
        try:
            device = PROVIDERS[provider](bundle, wishes)
            return _load(device, try_device(device, trust="success"), context)
        except DeltaportError as error:
            raise DeltaportError(f"cannot use {PROVIDERS[provider].label}: {error}") from error


def in_float32(runner: Runner, context: int) -> Engine | None:
    """A GPU's plainest program, on the weights that `runner` has loaded."""
    device, provider = runner.device, runner.program.provider
    program = device.bundle.manifest.plainest(provider)
    if program is runner.program or provider == Cpu.provider:
        return None
    plain = Runner(device, program)
    plain.seconds = {width: cost for width, cost in plain.seconds.items() if width <= max(runner.widths)}
    if not selftest.error(plain, plain.start(selftest.CONTEXT)) <= TOLERANCE:
        raise DeltaportError(f"the model overflows float16, and float32 gives wrong logits on {device.adapter.name}")
    return Engine(plain, plain.start(context), [])


def check_context(bundle: Bundle, context: int | None) -> None:
    longest = longest_context(bundle.manifest)
    if context is not None and not 2 <= context <= longest:
        raise DeltaportError(f"context must be between 2 and {longest:,} for this model, not {context:,}")


def find_gpu(kind: type[Device], bundle: Bundle, wishes: Wishes) -> Device:
    """A device that `auto` may take."""
    device = kind(bundle, wishes)
    if device.adapter.software:
        raise DeltaportError(f"{device.adapter.name} is a software adapter")
    if not device.programs:
        raise DeltaportError(NO_GRAPHS)
    return device


def _fastest(bundle: Bundle, context: int | None, wishes: Wishes) -> Engine:
    sound, faults = list[tuple[Device, Trial]](), dict[str, str]()
    for kind in GPUS:
        try:
            device = find_gpu(kind, bundle, wishes)
            if (trial := try_device(device, trust="all")).fault:
                raise DeltaportError(trial.fault)
            sound.append((device, trial))
        except DeltaportError as error:
            faults[kind.label] = str(error)
    sound.sort(key=lambda pair: Speed.of(pair[1]))
    while sound:
        device, trial = sound.pop(0)
        try:
            engine = _load(device, trial, context)
        except DeltaportError as error:
            faults[device.label] = str(error)
        if device.label in faults:
            device.close()  # only here, where the error no longer holds its buffers
            continue
        reasons = [f"Chose {device.label}, which {Speed.of(trial)}."]
        reasons += [f"{slower.label} {Speed.of(theirs)}." for slower, theirs in sound]
        reasons += [f"Not {label}: {fault}." for label, fault in faults.items()]
        return replace(engine, notes=[" ".join(reasons), *engine.notes])
    if wishes.adapter is not None:
        raise DeltaportError("; ".join(f"cannot use {label}: {fault}" for label, fault in faults.items()))
    device = Cpu(bundle, wishes)
    engine = _load(device, try_device(device, trust="success"), context)
    why = ". Nor on ".join(f"{label}: {fault}" for label, fault in faults.items())
    return replace(engine, notes=[f"Running on the CPU, not on {why}.", *engine.notes])


def _load(device: Device, trial: Trial, context: int | None) -> Engine:
    if trial.fault:
        raise DeltaportError(trial.fault)
    passed = trial.attempts[-1]
    notes = [f"Using the plainer, slower graphs {b.program!r}, because {a.fault}." for a, b in pairwise(trial.attempts)]
    with device_errors():
        runner = Runner(device, device.programs[passed.program], passed.seconds)
        sequence = runner.start(context or default_context(device, runner.program))
        runner.head(1, LAST)  # before the body: the CPU holds this largest matrix twice as it repacks it
        runner.read(sequence, [0]).scores()  # graphs load on first use, and a model that does not fit should fail here
        runner.rewind(sequence, 0)
    return Engine(runner, sequence, notes, passed.costs or Costs())
