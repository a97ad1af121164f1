"""The GPUs of Windows, as DXGI lists them."""

import ctypes
import sys
import uuid
from collections.abc import Iterator
from itertools import count

from runtime.providers.adapters.adapter import Adapter

_FACTORY_6 = uuid.UUID("c1b6694f-ff09-44a9-b03c-77900a0a1d17").bytes_le
_ADAPTER_1 = uuid.UUID("29038f61-3839-4626-91fd-086879011a05").bytes_le
_D3D12_DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7").bytes_le
_DXGI_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c").bytes_le
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC1, _ENUM_BY_PREFERENCE = 2, 9, 10, 29  # places in COM method tables
_CHECK_FEATURE_SUPPORT, _ARCHITECTURE, _SHADER_MODEL, _FEATURE_LEVEL_11 = 13, 1, 7, 0xB000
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
    ranked = [found.luid for found, _ in map(_describe, _handles(_HIGH_PERFORMANCE)) if not found.flags & _SOFTWARE]
    return [
        Adapter(index, found.name, driver, found.dedicated_video, found.shared, ranked.index(found.luid))
        for index, (found, driver) in enumerate(map(_describe, _handles(_UNSPECIFIED)))
        if found.luid in ranked
    ]


def is_integrated(index: int) -> bool:
    """An integrated Radeon may have gigabytes set aside as its own."""
    _node, _tiled, unified_memory, _coherent = _feature(index, _ARCHITECTURE, 0, 0, 0, 0)
    return bool(unified_memory)


def has_shader_model_6(index: int) -> bool:
    return _feature(index, _SHADER_MODEL, 0x60)[0] >= 0x60


def _feature(index: int, feature: int, *fields: int) -> list[int]:
    """Fills in the `fields` of a feature. Only a device knows them, so this starts one."""
    device, data = ctypes.c_void_p(), (ctypes.c_uint * len(fields))(*fields)
    for at, handle in enumerate(_handles(_UNSPECIFIED)):
        if sys.platform == "win32" and at == index:
            ctypes.oledll.d3d12.D3D12CreateDevice(handle, _FEATURE_LEVEL_11, _D3D12_DEVICE, ctypes.byref(device))
            _call(device, _CHECK_FEATURE_SUPPORT, feature, data, ctypes.sizeof(data))
            _call(device, _RELEASE)
    return list(data)


def _handles(preference: int) -> Iterator[ctypes.c_void_p]:
    """Each is valid until the next. Without a driver that DirectX 12 can use, there are none."""
    factory, handle = ctypes.c_void_p(), ctypes.c_void_p()
    if sys.platform != "win32" or ctypes.windll.dxgi.CreateDXGIFactory1(_FACTORY_6, ctypes.byref(factory)):
        return
    for index in count():
        if _call(factory, _ENUM_BY_PREFERENCE, index, preference, _ADAPTER_1, ctypes.byref(handle)):
            break
        yield handle
        _call(handle, _RELEASE)
    _call(factory, _RELEASE)


def _describe(handle: ctypes.c_void_p) -> tuple[_Description, str]:
    """With the version of the adapter's driver."""
    found, version = _Description(), (ctypes.c_uint16 * 4)()
    _call(handle, _GET_DESC1, ctypes.byref(found))
    _call(handle, _CHECK_INTERFACE_SUPPORT, _DXGI_DEVICE, version)
    return found, ".".join(map(str, reversed(version)))


def _call(instance: ctypes.c_void_p, method: int, *arguments: object) -> int:
    if sys.platform != "win32":
        raise NotImplementedError
    return ctypes.WINFUNCTYPE(ctypes.c_long, *[ctypes.c_void_p] * len(arguments))(method, "")(instance, *arguments)
