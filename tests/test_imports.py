import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HEAVY = {"torch", "transformers", "onnx", "olive"}
FORBIDDEN = {
    "runtime": {"deltaport", "export", "quantize", *HEAVY},
    "quantize": {"export", "runtime"},
    "export": {"transformers"},
}
EARLIER = {
    "bundle": set(),
    "providers": {"bundle"},
    "engine": {"bundle", "providers"},
    "generation": {"bundle", "providers", "engine"},
    "text": {"bundle"},
}
"""The folders of the runtime that each may import."""


def imports(place):
    files = place.rglob("*.py") if place.is_dir() else [place]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    modules = {
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    }
    return modules | {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_go_one_way(package):
    assert not {module.partition(".")[0] for module in imports(ROOT / package)} & (FORBIDDEN[package] | {"unittest"})


@pytest.mark.parametrize("folder", EARLIER)
def test_a_folder_of_the_runtime_imports_only_earlier_ones(folder):
    used = {module.split(".")[1] for module in imports(ROOT / "runtime" / folder) if module.startswith("runtime.")}
    assert used <= EARLIER[folder] | {folder, "errors", "limits", "receipts"}


def test_reading_a_checkpoint_needs_no_family():
    assert not [module for module in imports(ROOT / "export" / "checkpoint.py") if module.startswith("export.")]


def test_the_runtime_loads_no_build_library():
    code = "import sys, deltaport.command, runtime.chat, runtime.bench, runtime.doctor.bundle; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not (HEAVY | {"huggingface_hub"}) & set(loaded.split())
