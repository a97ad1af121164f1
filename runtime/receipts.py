"""Remembers what was slow to find out, in the user's cache folder. Without one, it is found out on every load."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import platformdirs
from pydantic import BaseModel, ValidationError

CACHE_VARIABLE = "DELTAPORT_CACHE"


def recall[R: BaseModel](kind: type[R], identity: object) -> R | None:
    """What was remembered for `identity`, which holds everything that the finding depends on."""
    with suppress(OSError, ValidationError):
        return kind.model_validate_json(_file(kind, identity).read_bytes())
    return None


def remember(finding: BaseModel, identity: object) -> None:
    file = _file(type(finding), identity)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(finding.model_dump_json(), "utf-8")


def _file(kind: type[BaseModel], identity: object) -> Path:
    folder = Path(os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("deltaport"))
    return folder / kind.__name__.lower() / hashlib.sha256(json.dumps(identity).encode()).hexdigest()
