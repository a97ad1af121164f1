"""The GPUs of Windows, as DXGI lists them."""

import ctypes
import sys
import uuid
from itertools import count

from runtime.providers.adapters.adapter import Adapter

_FACTORY_6 = uuid.UUID("c1b6694f-ff09-44a9-b03c-77900a0a1d17").bytes_le
_ADAPTER_1 = uuid.UUID("29038f61-3839-4626-91fd-086879011a05").bytes_le
_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c").bytes_le
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC1, _ENUM_BY_PREFERENCE = 2, 9, 10, 29  # places in COM method tables
_UNSPECIFIED, _HIGH_PERFORMANCE = 0, 2
_SOFTWARE = 2


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("ids", ctypes.c_uint * 4),
        ("dedicated_video", ctypes.c_size_t),
        ("dedicated_system", ctypes.c_size_t),
        ("shared", ctypes.c_size_t),
        ("luid", ctypes.c_uint64),
        ("flags", ctypes.c_uint),
    )


def dxgi_adapters() -> list[Adapter]:
    """Leaves out Windows' own software adapter, which DirectML refuses."""
    ranked = [found.luid for found, _ in _enumerate(_HIGH_PERFORMANCE) if not found.flags & _SOFTWARE]
    return [
        Adapter(index, found.name, driver, found.dedicated_video, found.shared, ranked.index(found.luid))
        for index, (found, driver) in enumerate(_enumerate(_UNSPECIFIED))
        if found.luid in ranked
    ]


def _enumerate(preference: int) -> list[tuple[_Description, str]]:
    """Each adapter's description, and the version of its driver."""
    adapters: list[tuple[_Description, str]] = []
    if sys.platform == "win32":

        def call(instance: ctypes.c_void_p, method: int, *arguments: object) -> int:
            signature = ctypes.WINFUNCTYPE(ctypes.c_long, *[ctypes.c_void_p] * len(arguments))
            return signature(method, "")(instance, *arguments)

        factory, handle = ctypes.c_void_p(), ctypes.c_void_p()
        if ctypes.windll.dxgi.CreateDXGIFactory1(_FACTORY_6, ctypes.byref(factory)):
            return []  # no driver that DirectX 12 can use
        for index in count():
            if call(factory, _ENUM_BY_PREFERENCE, index, preference, _ADAPTER_1, ctypes.byref(handle)):
                break
            found, version = _Description(), (ctypes.c_uint16 * 4)()
            call(handle, _GET_DESC1, ctypes.byref(found))
            call(handle, _CHECK_INTERFACE_SUPPORT, _DEVICE, version)
            call(handle, _RELEASE)
            adapters.append((found, ".".join(map(str, reversed(version)))))
        call(factory, _RELEASE)
    return adapters
