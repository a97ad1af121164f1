"""Turns ONNX Runtime's exceptions, which share no base class, into advice."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.errors import DeltaportError

_OUT_OF_MEMORY = "out of memory. Lower --context, close other programs, or build a smaller bundle with --max-size"
_ADVICE = "Update its driver, close other programs that use it and lower --context, or use --provider cpu"
_CAUSES = {
    **dict.fromkeys(("8007000E", "BAD ALLOC", "BAD_ALLOC", "FAILED TO ALLOCATE", "OUT_OF_DEVICE"), _OUT_OF_MEMORY),
    **dict.fromkeys(("887A0005", "887A0006", "887A0007", "887A0020"), f"Windows reset the GPU. {_ADVICE}"),
    **dict.fromkeys(("DEVICE_LOST", "IS LOST"), f"the GPU stopped answering. {_ADVICE}"),
}
_SOURCE_PLACES = re.compile(r"\S+\.(?:cc|cpp|h):\d+\)?(?: \S+::\S+)?")
"""Where in ONNX Runtime an error arose, which would be most of its text."""


class DeviceError(DeltaportError):
    """ONNX Runtime could not load or run a graph."""


class DeviceOverloaded(DeviceError):
    """The device ran out of memory or time, which says nothing about the next try."""


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except DeltaportError:
        raise
    except MemoryError:
        raise DeviceOverloaded(_OUT_OF_MEMORY) from None
    except Exception as error:
        if isinstance(error, UnicodeDecodeError):  # Windows words its errors in the local code page
            text = error.object.decode("ascii", "replace")
        elif isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime"):
            text = str(error)
        else:
            raise
        text = " ".join(_SOURCE_PLACES.sub("", text).split())
        if advice := next((advice for code, advice in _CAUSES.items() if code in text.upper()), None):
            raise DeviceOverloaded(f"{advice} ({text})") from error
        raise DeviceError(f"ONNX Runtime failed: {text}") from error
