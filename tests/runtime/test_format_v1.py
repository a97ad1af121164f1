"""A bundle of format version 1, a random two-layer hybrid, which every later version must open. Never rebuild it."""

import shutil
from pathlib import Path

import onnxruntime as ort
import pytest

from runtime import Model, selftest
from runtime.providers.adapters import list_adapters
from tests.programs import open_program

BUNDLE = Path(__file__).parent / "data" / "bundle-v1"


@pytest.mark.parametrize("program", ["cpu-fused", "cpu", "cpu-plain", "dml"])
def test_each_program_gives_the_logits_of_its_build(program):
    if program == "dml" and ("DmlExecutionProvider" not in ort.get_available_providers() or not list_adapters()):
        pytest.skip("needs DirectML")
    assert selftest.error(open_program(BUNDLE, program, 160).engine) < 0.05


def test_it_chats_from_a_read_only_folder_and_writes_nothing_there(tmp_path):
    folder = shutil.copytree(BUNDLE, tmp_path / "read only")
    files = sorted(folder.iterdir())
    for path in (*files, folder):
        path.chmod(0o555)
    reply = Model.load(folder, "cpu").chat([{"role": "user", "content": "Hi"}], 5, temperature=1, seed=0)
    reply.read()
    folder.chmod(0o755)
    assert (len(reply.tokens), sorted(folder.iterdir())) == (5, files)
