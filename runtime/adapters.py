"""The GPUs that DirectML can use, as DXGI lists them."""

import ctypes
import sys
import uuid
from dataclasses import dataclass
from itertools import count

from runtime.errors import DeltaportError

_FACTORY = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c").bytes_le
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC1, _ENUM_ADAPTERS1 = 2, 9, 10, 12  # places in COM method tables
_SOFTWARE = 2


@dataclass(frozen=True)
class Adapter:
    index: int
    name: str
    driver: str
    dedicated_bytes: int
    shared_bytes: int


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("ids", ctypes.c_uint * 4),
        ("dedicated_video", ctypes.c_size_t),
        ("dedicated_system", ctypes.c_size_t),
        ("shared", ctypes.c_size_t),
        ("luid", ctypes.c_uint * 2),
        ("flags", ctypes.c_uint),
    )


def list_adapters() -> list[Adapter]:
    """The hardware adapters. DirectML refuses the software one."""
    adapters: list[Adapter] = []
    if sys.platform == "win32":

        def call(instance: ctypes.c_void_p, method: int, *arguments: object) -> int:
            return ctypes.WINFUNCTYPE(ctypes.c_long, *[ctypes.c_void_p] * len(arguments))(method, "")(
                instance, *arguments
            )

        factory, handle, found, version = ctypes.c_void_p(), ctypes.c_void_p(), _Description(), (ctypes.c_uint16 * 4)()
        ctypes.oledll.dxgi.CreateDXGIFactory1(_FACTORY, ctypes.byref(factory))
        for index in count():
            if call(factory, _ENUM_ADAPTERS1, index, ctypes.byref(handle)):
                break
            call(handle, _GET_DESC1, ctypes.byref(found))
            call(handle, _CHECK_INTERFACE_SUPPORT, _DEVICE, version)
            call(handle, _RELEASE)
            if not found.flags & _SOFTWARE:
                driver = ".".join(map(str, reversed(version)))
                adapters.append(Adapter(index, found.name, driver, found.dedicated_video, found.shared))
        call(factory, _RELEASE)
    return adapters


def choose_adapter(adapters: list[Adapter], wanted: int | str | None) -> Adapter:
    """Picks by index or by part of the name. By default, takes the one with the most memory of its own."""
    if not adapters:
        raise DeltaportError("Windows reports no DirectX 12 GPU")
    if wanted is not None:
        text = str(wanted).casefold()
        matches = [a for a in adapters if text == str(a.index)] or [
            a for a in adapters if text in a.name.casefold() and len(text) > 1
        ]
        if not matches:
            listed = ", ".join(f"{adapter.index} ({adapter.name})" for adapter in adapters)
            raise DeltaportError(f"there is no adapter {wanted!r}. This machine has: {listed}")
        adapters = matches
    return max(adapters, key=lambda adapter: adapter.dedicated_bytes)
