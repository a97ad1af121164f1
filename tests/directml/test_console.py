"""The chat on Windows, where NUL passes for a terminal."""

import subprocess
import sys

import pytest

from tests.gpus import DATA


@pytest.mark.parametrize("prompt", [["--prompt", "Hi"], []], ids=["one message", "no input"])
def test_the_chat_runs_with_its_streams_on_nul(prompt):
    command = [sys.executable, "-m", "runtime.chat", DATA / "bundle-v2", "--provider", "cpu", "--max-tokens", "2"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    assert subprocess.run([*command, *prompt], timeout=120, **streams).returncode == 0
