"""How much memory this process may take, and giving it back."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> tuple[int, str]:
    """The tightest limit in bytes, and the words that go before that size in a sentence."""
    return min([(psutil.virtual_memory().total, "this machine has"), *_container_limits(), *_process_limits()])


def return_freed_memory() -> None:
    """glibc would keep most of it for this process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _container_limits() -> Iterator[tuple[int, str]]:
    """A limit on any group above the process's own holds too. Version 2 of control groups names no controller."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = PurePosixPath(path.lstrip("/"))
            for file in (CGROUPS / controller / group / name for group in (own, *own.parents)):
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    yield int(limit), "its container or control group allows"


def _process_limits() -> Iterator[tuple[int, str]]:
    if sys.platform == "linux":
        for flag, kind in {"-d": psutil.RLIMIT_DATA, "-v": psutil.RLIMIT_AS}.items():
            if (limit := psutil.Process().rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit, f"ulimit {flag} allows"
