"""The doctor's report on the machine. It needs no working ONNX Runtime, so it can explain a broken one."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import psutil

from runtime.adapters import list_adapters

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
    yield True, f"CPU: {psutil.cpu_count(logical=False)} cores, {gib(memory.available)} of {gib(memory.total)} free"
    for a in list_adapters():
        sizes = f"{gib(a.dedicated_bytes)} of its own and {gib(a.shared_bytes)} shared"
        yield True, f"Adapter {a.index}: {a.name}, driver {a.driver}, {sizes}"


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
