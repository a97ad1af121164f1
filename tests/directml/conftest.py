import pytest

from tests.gpus import need_gpu


@pytest.fixture(scope="session", autouse=True)
def needs_directml(request):
    need_gpu("dml", request.config)


@pytest.fixture(scope="session")
def gpu_work(needs_directml):
    """A context manager that counts dispatches and bytes."""
    shim = pytest.importorskip("d3d12_shim", reason="GPU work can be counted only under Wine")
    shim.start_counting()
    return shim.gpu_work
