import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from export.build import build
from runtime import limits
from runtime.errors import DeltaportError, run_command


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "500000000"}),
        ("0::/slice/job\n", {"slice/job/memory.max": "max", "slice/memory.max": "500000000"}),
        ("5:cpu:/docker/a\n4:memory:/docker/a\n", {"memory/memory.limit_in_bytes": "500000000"}),
    ],
)
def test_a_build_that_a_container_would_kill_is_refused(random_checkpoint, tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    with pytest.raises(DeltaportError, match=r"of memory, and its container .* 500(\.0)? MB"):
        build(random_checkpoint, tmp_path / "bundle", quant="rtn")


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit")
def test_a_build_under_ulimit_ends_in_one_line(random_checkpoint, tmp_path):
    command = [sys.executable, "-m", "export.build", random_checkpoint, "-o", tmp_path / "bundle", "--quant", "rtn"]
    limited = ["sh", "-c", 'ulimit -d 1000000 && OMP_NUM_THREADS=1 exec "$@"', "sh", *command]
    done = subprocess.run(limited, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("error: the build needs"), "ulimit -d" in line) == (1, True, True)


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_failed_allocation_ends_in_one_line(allocate):
    with pytest.raises(SystemExit, match=r"^error: out of memory[^\n]*$"):
        run_command(lambda: allocate(2**58))
