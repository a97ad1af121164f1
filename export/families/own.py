"""A family from the user's own file. This is the only code that a build loads, and only from a path the user gives."""

import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from export.definition import Definition
from runtime.errors import DeltaportError


def own_family(file: Path) -> type[Definition[Any]]:
    """Runs `file`, and returns the one `Definition` in it. Its folder is not put on the import path."""
    if not file.is_file():
        raise DeltaportError(f"the definition {file} is not a file")
    module = sys.modules["deltaport_definition"] = ModuleType("deltaport_definition")  # pydantic looks it up there
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise DeltaportError(f"the definition failed to load ({place}): {type(error).__name__}: {error}") from error
    found = {
        value
        for value in vars(module).values()
        if inspect.isclass(value) and value.__module__ == module.__name__ and issubclass(value, Definition)
    }
    if len(found) != 1:
        raise DeltaportError(f"{file} must define one subclass of export.definition.Definition, not {len(found)}")
    family = found.pop()
    if missing := sorted(family.__abstractmethods__) + ["config_type"] * (not hasattr(family, "config_type")):
        raise DeltaportError(f"{family.__name__} in {file} lacks {', '.join(missing)}")
    return family
