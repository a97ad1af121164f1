"""The one exception that users can cause, and how commands show it."""

import sys
from collections.abc import Callable

from pydantic import ValidationError


class DeltaportError(Exception):
    """Something that the user can mend. The message names the cause."""


def describe(error: ValidationError) -> str:
    """Puts pydantic's findings on one line."""
    findings = ((".".join(map(str, found["loc"])), found["msg"]) for found in error.errors())
    return "; ".join(f"{field}: {message}" if field else message for field, message in findings)


def run_command(main: Callable[[], None]) -> None:
    """Runs a command, and ends it with one line in place of a traceback when the user can mend the fault."""
    try:
        main()
    except (DeltaportError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
