"""On Windows, a virus scanner or an indexer holds a new file for a moment, and nothing can move or remove it then."""

import errno
import time
from collections.abc import Callable

PATIENCE = 5.0
"""Seconds after which the file counts as really in use."""


def patiently[**P](change: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Renames, replaces or removes something that was just written, and tries again while it is locked."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            change(*args, **kwargs)
            return
        except OSError as error:
            # A removed file stays in its folder for as long as it is held.
            locked = isinstance(error, PermissionError) or error.errno == errno.ENOTEMPTY
            if not locked or time.monotonic() > deadline:
                raise
        time.sleep(0.05)
