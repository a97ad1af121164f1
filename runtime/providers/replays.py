"""Replays WebGPU's recordings on ONNX Runtime 1.24, which lets a plug-in record a call but never asks for it again.

DirectML's wheel ends at that version. So we ask the plug-in ourselves, through the C interface by which later versions
do: `OrtEpFactory` and `OrtEp` in onnxruntime_ep_c_api.h. Both are tables of functions that only ever grow.
"""

import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_void_p, cast
from threading import Lock, get_ident
from typing import Any

import onnxruntime as ort

from runtime.providers.device import VERSION
from runtime.providers.errors import DeviceError

_FACTORY = {"win32": 25, "linux": 33}.get(sys.platform, 0) if VERSION[:3] == (1, 24, 4) else 0
"""The place of the factory in an `OrtEpDevice`, in words. That is private, so only the tested wheels have one."""
_WRAPPED = 2
"""The place in a pybind11 object of what it wraps."""
_CREATE_EP, _IS_GRAPH_CAPTURED, _REPLAY_GRAPH = 4, 18, 19
_CreateEp = CFUNCTYPE(c_void_p, *[c_void_p] * 6, POINTER(c_void_p))
_WATCHING = Lock()

NEEDED = bool(_FACTORY)


class Replayer:
    """The recordings of one session."""

    def __init__(self, provider: int) -> None:
        self._provider, functions = provider, _words(provider)
        self._is_recorded = CFUNCTYPE(c_bool, c_void_p, c_int)(functions[_IS_GRAPH_CAPTURED])
        self._replay = CFUNCTYPE(c_void_p, c_void_p, c_int)(functions[_REPLAY_GRAPH])

    def run(self, recording: int, record: Callable[[], None]) -> None:
        """`record` runs the call through the session, and keeps that alive."""
        if not self._is_recorded(self._provider, recording):
            record()
        elif self._replay(self._provider, recording):
            raise DeviceError("WebGPU could not replay a call")


def with_replayer(
    device: ort.OrtEpDevice, start: Callable[[], ort.InferenceSession]
) -> tuple[ort.InferenceSession, Replayer]:
    """Starts a session on `device`, and sees which provider the plug-in's factory makes for it."""
    factory, made = _words(_words(_words(id(device))[_WRAPPED])[_FACTORY]), dict[int, int]()

    @_CreateEp
    def create_and_note(*arguments: Any) -> int | None:
        failure = _CreateEp(create)(*arguments)
        made[get_ident()] = arguments[-1][0]
        return failure

    with _WATCHING:
        create, factory[_CREATE_EP] = factory[_CREATE_EP], cast(create_and_note, c_void_p).value
        try:
            return start(), Replayer(made[get_ident()])
        finally:
            factory[_CREATE_EP] = create


def _words(address: int) -> Any:
    return cast(address, POINTER(c_void_p))
