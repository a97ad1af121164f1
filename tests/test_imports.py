import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "transformers", "onnx", "olive"}
FORBIDDEN = {"runtime": {"export", "quantize", *HEAVY}, "quantize": {"export", "runtime"}, "export": {"transformers"}}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_go_one_way(package):
    nodes = [node for file in (ROOT / package).rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not {module.partition(".")[0] for module in modules} & FORBIDDEN[package]


def test_the_runtime_loads_no_build_library():
    code = "import sys, runtime.chat, runtime.bench, runtime.checkup; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not HEAVY & set(loaded.split())
