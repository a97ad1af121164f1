"""The one exception that users can cause, and how commands show it."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|bad.alloc|Cannot allocate memory|can't start new thread|failed to map segment"
)
"""How PyTorch, C++, the system, Python's threads and the loader of libraries say it."""
MOST_FINDINGS = 10
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

type Parse = Callable[[ArgumentParser], Namespace]
"""How a command gets its arguments. `deltaport` gives its own way, which knows the names of models."""


class DeltaportError(Exception):
    """Something that the user can mend. The message names the cause."""


class PromptTooLong(DeltaportError):
    def __init__(self, count: str, context: int, maximum: int | None, pictures: bool = False) -> None:
        """`count` is the prompt's length as it is to be shown, and `maximum` the model's longest context."""
        if maximum is not None and context >= maximum:
            advice = "Shorten it: no --context (context= in Python) can be larger for this model"
        else:
            advice = "Shorten it, or raise --context (context= in Python)"
            advice += f" up to this model's maximum of {maximum:,}" if maximum else ""
        advice += ". With a lower --image-tokens (image_tokens=), its pictures take less" * pictures
        super().__init__(
            f"the prompt has {count} tokens, which leaves no room for a reply in a context of {context:,}. {advice}"
        )


def printable(text: str) -> str:
    """Without what a terminal would obey."""
    return _CONTROL_CHARACTERS.sub("", text)


def describe(error: ValidationError) -> str:
    """Puts pydantic's first findings on one line."""
    findings = ((".".join(map(str, found["loc"])), found["msg"]) for found in error.errors()[:MOST_FINDINGS])
    line = "; ".join(f"{field}: {message}" if field else message for field, message in findings)
    return f"{line}; and {more:,} more" if (more := error.error_count() - MOST_FINDINGS) > 0 else line


def explain(error: Exception) -> str:
    """Its message, for validators whose own sentences need no label from pydantic."""
    return describe(error).replace("Value error, ", "") if isinstance(error, ValidationError) else str(error)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except DeltaportError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise DeltaportError("out of memory. Close other programs, or raise this process's limit") from error
        raise


def run_command(main: Callable[[], None]) -> None:
    """Runs a command, and ends it with one line in place of a traceback when the user can mend the fault."""
    try:
        with memory_errors():
            main()
    except (DeltaportError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)
