import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from export.build import build
from runtime import DeltaportError

ROOT = Path(__file__).parents[3]
WATCHED = """
import os, runpy, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os.write(2, f"network use: {event} {arguments}".encode())
        os._exit(99)

sys.addaudithook(refuse)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run_without_network(module, *arguments, folder, **variables):
    """Ends the command at its first use of the network. It does not run as CI, in which Olive is quiet anyway."""
    markers = ("CI", "GITHUB_ACTIONS", "TF_BUILD", "HF_HUB_OFFLINE")
    environment = {name: value for name, value in os.environ.items() if name not in markers}
    environment |= {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", **variables}
    command = [sys.executable, "-c", WATCHED, module, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def direct(random_checkpoint, tmp_path_factory):
    return build(random_checkpoint, tmp_path_factory.mktemp("direct") / "out", olive=False, calibration_tokens=8192)


def test_the_command_builds_through_olive_without_the_network_and_reports(random_checkpoint, direct, tmp_path):
    arguments = random_checkpoint, "-o", "my модель", "--calibration-tokens", 8192
    done = run_without_network("export.build", *arguments, folder=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["my модель"]
    for file in direct.folder.iterdir():
        assert (tmp_path / "my модель" / file.name).read_bytes() == file.read_bytes()
    assert "of memory" in done.stderr
    assert "left" in done.stderr
    assert f"KL divergence from the float model: {direct.manifest.build['check']['scores']['kl']:.4f}" in done.stdout
    assert "> What is a violin?" in done.stdout
    assert "python -m runtime.chat" in done.stdout


def test_the_sample_runs_through_olives_own_command(random_checkpoint, direct, tmp_path):
    sample = ROOT / "samples" / "olive"
    files = "--run-config", sample / "workflow.json", "--package-config", sample / "passes.json"
    done = run_without_network("olive", "run", *files, "-m", random_checkpoint, folder=tmp_path, CI="1")
    manifest = tmp_path / "bundles" / "olive" / "manifest.json"
    assert manifest.exists(), done.stdout
    assert json.loads(manifest.read_bytes())["files"] == direct.manifest.files
    assert len(list(tmp_path.rglob("weights.bin"))) == 1


def test_an_error_inside_a_pass_reaches_the_caller(random_checkpoint, tmp_path, capfd):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(DeltaportError, match="too little text"):
        build(random_checkpoint, tmp_path / "out", calibration=tmp_path / "short.txt")
    assert capfd.readouterr() == ("", "")
