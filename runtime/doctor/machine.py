"""The doctor's report on the machine. It needs no working ONNX Runtime, so it can explain a broken one."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import psutil

from runtime.providers.adapters import list_adapters

Finding = tuple[bool, str]
"""Whether all is well, and what was found."""

_DEFAULT, _SUBSTITUTE = "onnxruntime-directml", "onnxruntime-windowsml"
"""The wheels that have DirectML."""
_WHEELS = ("onnxruntime", _DEFAULT, _SUBSTITUTE, "onnxruntime-gpu", "onnxruntime-webgpu")
"""They all install the same module."""


def installation() -> Iterator[Finding]:
    names = ("deltaport", *_WHEELS, "onnxruntime-ep-webgpu", "numpy", "tokenizers")
    versions = {name: found.version for name in names for found in metadata.distributions(name=name)}
    yield True, f"Python {platform.python_version()} on {platform.platform()}"
    yield True, ", ".join(f"{name} {version}" for name, version in versions.items())
    wheels = [name for name in _WHEELS if name in versions]
    windows = sys.platform == "win32"
    wanted = "onnxruntime" if not windows else _SUBSTITUTE if _SUBSTITUTE in wheels else _DEFAULT
    fix = f"Run: pip uninstall -y {' '.join(wheels)}, and then: pip install {wanted}"
    if len(wheels) > 1:
        yield False, f"{' and '.join(wheels)} overwrite each other's files. {fix}"
    elif windows and wheels and wheels != [wanted]:
        yield False, f"{wheels[0]} has no DirectML. {fix}"
    elif wheels == [_DEFAULT]:
        swap = f"pip uninstall -y {_DEFAULT}, and then: pip install {_SUBSTITUTE}"
        yield True, f"{_SUBSTITUTE} has the same DirectML, and makes WebGPU faster. To swap, run: {swap}"


def hardware() -> Iterator[Finding]:
    memory = psutil.virtual_memory()
    yield True, f"CPU: {psutil.cpu_count(logical=False)} cores, {gib(memory.available)} of {gib(memory.total)} free"
    for a in list_adapters():
        sizes = f"{gib(a.dedicated_bytes)} of its own and {gib(a.shared_bytes)} shared"
        yield True, f"Adapter {a.index}: {a.name}, driver {a.driver}, {'in software' if a.software else sizes}"


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
