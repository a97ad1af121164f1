"""Chooses the device and the program to run, and says why when it is not the first choice."""

import onnxruntime as ort

from runtime import selftest
from runtime.adapters import choose_adapter, list_adapters
from runtime.bundle import Bundle, Program
from runtime.devices import Cpu, Device, DeviceError, DirectML, cpu_operators, device_errors
from runtime.engine import Engine
from runtime.errors import DeltaportError

DEFAULT_CONTEXT = 4096
MAX_CONTEXT = 2**21
"""Well within what two digits of a position can count."""


def open_engine(
    bundle: Bundle, provider: str, context: int | None, threads: int | None, adapter: int | str | None
) -> tuple[Engine, list[str]]:
    """Returns an engine that has passed the self-test, and what the user must be told about it."""
    if provider not in ("auto", "dml", "cpu"):
        raise DeltaportError(f"provider must be auto, dml or cpu, not {provider!r}")
    if provider == "cpu" and adapter is not None:
        raise DeltaportError("an adapter can be chosen only with DirectML, not with provider cpu")
    if threads is not None and not 1 <= threads <= 1024:
        raise DeltaportError(f"threads must be between 1 and 1024, not {threads}")
    context, notes = checked_context(bundle, context), list[str]()
    if provider != "cpu":
        try:
            return _first_sound(directml(bundle, adapter), context, notes), notes
        except DeltaportError as error:
            if provider == "dml" or adapter is not None:
                raise DeltaportError(f"cannot use DirectML: {error}") from error
            notes = [f"Running on the CPU, not on DirectML: {error}."]
    return _first_sound(Cpu(bundle, threads), context, notes), notes


def checked_context(bundle: Bundle, context: int | None) -> int:
    manifest = bundle.manifest
    longest = min(manifest.max_context or MAX_CONTEXT, MAX_CONTEXT)
    if context is None:
        attends = any(state.is_cache for program in manifest.programs.values() for state in program.states.values())
        return min(DEFAULT_CONTEXT, longest) if attends else longest
    if not 2 <= context <= longest:
        raise DeltaportError(f"context must be between 2 and {longest:,} for this model, not {context:,}")
    return context


def directml(bundle: Bundle, adapter: int | str | None) -> DirectML:
    if "DmlExecutionProvider" not in ort.get_available_providers():
        raise DeltaportError("this ONNX Runtime has no DirectML provider, which needs onnxruntime-directml on Windows")
    return DirectML(bundle, choose_adapter(list_adapters(), adapter))


def programs_for(device: Device) -> dict[str, Program]:
    """The programs that the installed ONNX Runtime can load on a device, best first."""
    programs, known = device.bundle.manifest.programs.items(), cpu_operators()
    return {name: p for name, p in programs if p.provider == device.provider and known.issuperset(p.needs)}


def _first_sound(device: Device, context: int, notes: list[str]) -> Engine:
    fault = f"the bundle has no graphs for {device.provider}"
    for index, (name, program) in enumerate(programs_for(device).items()):
        if index:
            notes.append(f"Using the plainer, slower graphs {name!r}, because {fault}.")
        try:
            if engine := _tested(device, program, context):
                return engine
            fault = f"the graphs {name!r} compute wrong logits on {device.name}"
        except DeviceError as error:
            fault = str(error)
        device.close()
    raise DeltaportError(fault)


def _tested(device: Device, program: Program, context: int) -> Engine | None:
    with device_errors():
        engine = Engine(device, program, context)
        if not selftest.passes(engine):
            return None
        engine.read([0], 0)  # graphs load on first use, and a model that does not fit should fail here
        engine.scores()
        return engine
