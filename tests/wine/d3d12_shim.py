"""Makes Wine's Direct3D 12 behave as Windows' does where DirectML relies on it, and counts GPU work.

Loaded at start-up in the Windows Python under Wine only. Three things differ from Windows:
- EnumerateMetaCommands is a stub that fails. Here it reports no vendor kernels, so DirectML uses its own shaders.
- Each D3D12CreateDevice call makes a new device. Windows returns one per adapter, and ONNX Runtime
  relies on that to pass buffers between its allocator and its sessions.
- DirectML compiles fused operators to DXIL. Wine 10 contains a DXIL reader but never selects it. Here it does.

With DML_WEBGPU set, WebGPU gets a device too, though one without float16.
"""

import ctypes as c
import itertools
import os
import struct
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PTR, _HRESULT, _U32, _U64 = c.c_void_p, c.c_long, c.c_uint, c.c_uint64
_DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7").bytes_le
_UNKNOWN = uuid.UUID("00000000-0000-0000-c000-000000000046").bytes_le
_keep: list[object] = []
_totals: Counter[str] = Counter()


def _write(address: int, data: bytes) -> None:
    c.windll.kernel32.VirtualProtect(_PTR(address), len(data), 0x40, c.byref(c.c_ulong()))
    c.memmove(address, data, len(data))


def _address(function: object) -> bytes:
    _keep.append(function)
    return struct.pack("<Q", c.cast(function, _PTR).value)


def _jump(target: bytes) -> bytes:
    return b"\x48\xb8" + target + b"\xff\xe0"  # mov rax, target; jmp rax


def _slot(instance: _PTR, index: int) -> int:
    return _PTR.from_address(instance.value).value + 8 * index


def _method(instance: _PTR, index: int, *arguments: type) -> Callable[..., int]:
    return c.WINFUNCTYPE(_HRESULT, _PTR, *arguments)(_PTR.from_address(_slot(instance, index)).value)


def _replace(instance: _PTR, index: int, body: Callable[..., int], *arguments: type) -> None:
    _write(_slot(instance, index), _address(c.WINFUNCTYPE(_HRESULT, _PTR, *arguments)(body)))


def _watch(instance: _PTR, index: int, observer: Callable[..., None], *arguments: type) -> None:
    original = _method(instance, index, *arguments)

    def watched(*values: int) -> int:
        observer(*values)
        return original(*values)

    _replace(instance, index, watched, *arguments)


def _open_device() -> _PTR:
    create, device = c.WinDLL("d3d12").D3D12CreateDevice, _PTR()
    if status := create(None, 0xB000, _DEVICE, c.byref(device)):
        raise OSError(f"D3D12CreateDevice failed with {status & 0xFFFFFFFF:#x}")

    def no_metacommands(this: int, count: int, descriptions: int) -> int:
        _U32.from_address(count).value = 0
        return 0

    def same_device(adapter: int, level: int, interface: int, out: int) -> int:
        return _method(device, 0, _PTR, _PTR)(device, interface, out) if out else 1

    _replace(device, 59, no_metacommands, _PTR, _PTR)
    target = _address(c.WINFUNCTYPE(_HRESULT, _PTR, _U32, _PTR, _PTR)(same_device))
    _write(c.cast(create, _PTR).value, _jump(target))
    return device


def _read_dxil(device: _PTR) -> None:
    wined3d, lock = c.WinDLL("wined3d"), threading.Lock()
    dxbc_reader, dxil_reader = (wined3d._handle + int(at, 16) for at in os.environ["DML_SHADER_READERS"].split())
    create, prologue = _method(device, 11, _PTR, _PTR, _PTR), c.string_at(dxbc_reader, 12)

    def create_pipeline(this: int, description: int, interface: int, out: int) -> int:
        shader = (_U64 * 2).from_address(description + 8)
        original, code = tuple(shader), c.string_at(*shader)
        offsets = struct.unpack_from(f"<{int.from_bytes(code[28:32], 'little')}I", code, 32)
        sections = [
            (code[at : at + 4], shader[0] + at + 8, int.from_bytes(code[at + 4 : at + 8], "little")) for at in offsets
        ]
        with lock:
            if all(tag != b"DXIL" for tag, _, _ in sections):
                return create(this, description, interface, out)
            sections.append((b"SHEX", shader[0], 4))  # Wine accepts a shader only if it has this section
            table = b"".join(struct.pack("<4s4xQQ", *section) for section in sections)
            wined3d.vkd3d_shader_serialize_dxbc(c.c_size_t(len(sections)), table, shader, None)
            _write(dxbc_reader, _jump(struct.pack("<Q", dxil_reader)))
            status = create(this, description, interface, out)
            _write(dxbc_reader, prologue)
            wined3d.vkd3d_shader_free_shader_code(shader)
            shader[:] = original
            return status

    _replace(device, 11, create_pipeline, _PTR, _PTR, _PTR)


def _nap_while_waiting(device: _PTR) -> None:
    """ONNX Runtime polls a fence without a pause, which takes a core from a software device."""
    fence, polls, prototype = _PTR(), itertools.count(1), c.WINFUNCTYPE(_U64, _PTR)
    _method(device, 36, _U64, _U32, _PTR, _PTR)(device, 0, 0, _UNKNOWN, c.byref(fence))
    original = prototype(_PTR.from_address(_slot(fence, 8)).value)

    def completed_value(this: int) -> int:
        if next(polls) % 32 == 0:
            c.windll.kernel32.Sleep(1)
        return original(this)

    _write(_slot(fence, 8), _address(prototype(completed_value)))


def _admit_webgpu(device: _PTR) -> None:
    """It asks for shader model 6, a handle to its fence, and each pipeline's cached form. The last two go unused."""
    check, create = _method(device, 13, _U32, _PTR, _U32), _method(device, 11, _PTR, _PTR, _PTR)
    make_blob = c.WinDLL("d3dcompiler_47").D3DCreateBlob

    def any_handle(this: int, fence: int, attributes: int, access: int, name: int, out: int) -> int:
        _PTR.from_address(out).value = c.windll.kernel32.CreateEventW(None, 0, 0, None)
        return 0

    def check_feature(this: int, feature: int, data: int, size: int) -> int:
        if feature != 7:
            return check(this, feature, data, size)
        _U32.from_address(data).value = 0x62
        return 0

    def create_pipeline(this: int, description: int, interface: int, out: int) -> int:
        if not (status := create(this, description, interface, out)):
            _replace(_PTR.from_address(out), 8, lambda this, blob: make_blob(c.c_size_t(1), _PTR(blob)), _PTR)
        return status

    _replace(device, 11, create_pipeline, _PTR, _PTR, _PTR)
    _replace(device, 31, any_handle, _PTR, _PTR, _U32, _PTR, _PTR)
    _replace(device, 13, check_feature, _U32, _PTR, _U32)


def start_counting() -> None:
    """Installs the counters that `gpu_work` reads. Call it once, before the first session is created."""
    allocator, commands, queue = _PTR(), _PTR(), _PTR()
    _method(_device, 8, _PTR, _PTR, _PTR)(_device, bytes(16), _UNKNOWN, c.byref(queue))
    _method(_device, 9, _U32, _PTR, _PTR)(_device, 0, _UNKNOWN, c.byref(allocator))
    _method(_device, 12, _U32, _U32, _PTR, _PTR, _PTR, _PTR)(
        _device, 0, 0, allocator, None, _UNKNOWN, c.byref(commands)
    )
    recorded: dict[int, Counter[str]] = {}  # a command list can be submitted many times

    def record(this: int, **work: int) -> None:
        recorded.setdefault(this, Counter()).update(work)

    def submit(this: int, count: int, lists: int) -> None:
        _totals["submissions"] += 1
        for address in (_PTR * count).from_address(lists):
            _totals.update(recorded.get(address, {}))

    def allocate(this: int, heap: int, flags: int, description: int, *rest: int) -> None:
        if _U32.from_address(heap).value == 1:  # the GPU's own heap, not upload or read-back
            _totals["allocated_bytes"] += _U64.from_address(description + 16).value

    def release(this: int) -> int:
        if not (references := original_release(this)):
            recorded.pop(this, None)
        return references

    original_release = _method(commands, 2)
    _replace(commands, 2, release)
    _watch(commands, 10, lambda this, *_: recorded.pop(this, None), _PTR, _PTR)
    _watch(commands, 14, lambda this, *_: record(this, dispatches=1), _U32, _U32, _U32)
    _watch(commands, 15, lambda this, *a: record(this, copied_bytes=a[-1]), _PTR, _U64, _PTR, _U64, _U64)
    _watch(queue, 10, submit, _U32, _PTR)
    _watch(_device, 27, allocate, _PTR, _U32, _PTR, _U32, _PTR, _PTR, _PTR)


@contextmanager
def gpu_work() -> Iterator[Counter[str]]:
    """Yields a counter that, after the block, holds its dispatches, submissions, copied_bytes and allocated_bytes."""
    before, work = _totals.copy(), Counter[str]()
    yield work
    work.update(_totals - before)


_device = _open_device()
_read_dxil(_device)
if "DML_SOFTWARE_DEVICE" in os.environ:
    _nap_while_waiting(_device)
if "DML_WEBGPU" in os.environ:
    _admit_webgpu(_device)
