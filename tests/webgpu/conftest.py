import pytest

from tests.gpus import need_gpu


@pytest.fixture(scope="session", autouse=True)
def needs_webgpu(request):
    need_gpu("webgpu", request.config)
