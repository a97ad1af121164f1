import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deltaport.hub import running
from tests.runtime.scripted import PATIENCE

START = """
import sys
sys.path.append(sys.argv.pop(1))
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
import huggingface_hub.constants
huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1024
from deltaport.command import main
main()
"""
"""As with `python -m`, the working folder comes first in the search path. Small files arrive in many pieces."""


class User:
    """Runs the command in a folder with scripts named like our packages. By default, there is no build extra."""

    def __init__(self, folder, hub):
        self.folder, self.store = folder, folder / "home" / "models"
        for name in ("export", "runtime", "quantize"):
            (folder / f"{name}.py").write_text("raise SystemExit('the script of the user ran')")
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_") or "SYMLINKS" in key}
        self.environment = kept | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / "hf"),
            "HF_TOKEN": "mock",
            "NO_PROXY": "127.0.0.1",
            "DELTAPORT_HOME": str(folder / "home"),
        }

    def start(self, *words, builds=False):
        missing = "" if builds else "torch olive onnx transformers safetensors"
        command = [sys.executable, "-c", START, Path(__file__).parents[2], missing, *words]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, encoding="utf-8", **streams)

    def __call__(self, *words, fails=False, builds=False):
        with self.start(*words, builds=builds) as process:
            output, notes = process.communicate(timeout=5 * PATIENCE)
        assert (bool(process.returncode), "Traceback" in notes) == (fails, False), notes
        return notes if fails else output + notes

    def keep(self, bundle, name):
        return shutil.copytree(bundle, self.store / name.replace("/", "--"))


@pytest.fixture
def hub():
    with running() as hub:
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)
