"""`runtime`, `export` and `quantize` are common names for scripts. Python would import a user's own in our place."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def claim(name: str) -> None:
    """Imports the package that was installed beside this one, whatever comes first in the search path."""
    spec = PathFinder.find_spec(name, [str(Path(__file__).parents[1])])
    assert spec
    assert spec.loader
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    elif not (file := getattr(sys.modules[name], "__file__", None)) or not Path(file).samefile(str(spec.origin)):
        raise ImportError(f"deltaport needs the module name {name!r}, which {file} has taken. Rename that file")
