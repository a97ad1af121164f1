"""The GPUs of Linux, as Vulkan lists them."""

import ctypes
import struct
from dataclasses import replace
from functools import cache

from runtime.providers.adapters.adapter import Adapter

_INSTANCE_CREATE_INFO = 1
_INTEGRATED, _DISCRETE, _CPU = 1, 2, 4
_RANKS = {_DISCRETE: 0, _INTEGRATED: 1, _CPU: 2}
"""The order in which WebGPU lists the kinds of device. Any other comes last."""
_DEVICE_LOCAL = 1
_NVIDIA = 0x10DE
"""It packs its driver's version in a way of its own."""
_HEAPS_AT = 260
"""The offset of the heaps in VkPhysicalDeviceMemoryProperties: their number, and then each one's size and flags."""


@cache
def vulkan_adapters() -> list[Adapter]:
    """The instance is kept, and with it the drivers. NVIDIA's cannot be loaded more than a few dozen times."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    instance, number = ctypes.c_void_p(), ctypes.c_uint32(64)
    if vulkan.vkCreateInstance(struct.pack("<I60x", _INSTANCE_CREATE_INFO), None, ctypes.byref(instance)):
        return []
    handles = (ctypes.c_void_p * number.value)()
    failed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(number), handles) < 0
    found = [] if failed else [_describe(vulkan, index, handles[index]) for index in range(number.value)]
    ranked = sorted(found, key=lambda adapter: adapter.rank)
    return [replace(adapter, rank=ranked.index(adapter)) for adapter in found]


def _describe(vulkan: ctypes.CDLL, index: int, handle: int | None) -> Adapter:
    """Its `rank` is still that of its kind."""
    properties, memory = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(1024)
    vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(handle), properties)
    vulkan.vkGetPhysicalDeviceMemoryProperties(ctypes.c_void_p(handle), memory)
    _, version, vendor, _, kind, name = struct.unpack_from("<5I256s", properties)
    minor, patch = (version >> 14 & 255, version >> 6 & 255) if vendor == _NVIDIA else divmod(version % 2**22, 2**12)
    (number,) = struct.unpack_from("<I", memory, _HEAPS_AT)
    heaps = list(struct.iter_unpack("<QI4x", memory.raw[_HEAPS_AT + 4 :][: 16 * number]))
    dedicated = sum(size for size, flags in heaps if flags & _DEVICE_LOCAL and kind == _DISCRETE)
    return Adapter(
        index=index,
        name=name.partition(b"\0")[0].decode(errors="replace"),
        driver=f"{version >> 22}.{minor}.{patch}",
        dedicated_bytes=dedicated,
        shared_bytes=sum(size for size, _ in heaps) - dedicated,
        rank=_RANKS.get(kind, len(_RANKS)),
        software=kind == _CPU,
    )
