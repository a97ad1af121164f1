import onnxruntime as ort
import pytest

from runtime.providers.adapters import list_adapters


@pytest.fixture(scope="session", autouse=True)
def needs_directml():
    if "DmlExecutionProvider" not in ort.get_available_providers() or not list_adapters():
        pytest.skip("needs DirectML: Windows with a GPU, or tests/wine")


@pytest.fixture(scope="session")
def gpu_work(needs_directml):
    """A context manager that counts dispatches and bytes."""
    shim = pytest.importorskip("d3d12_shim", reason="GPU work can be counted only under Wine")
    shim.start_counting()
    return shim.gpu_work
