"""How models are named, and where the user's own data is kept."""

import os
import re
from pathlib import Path

import platformdirs

HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+", re.ASCII)


def home() -> Path:
    return Path(os.environ.get("DELTAPORT_HOME") or platformdirs.user_data_dir("deltaport", False)).expanduser()
