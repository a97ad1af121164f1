"""These tests run on each GPU provider that the machine has, and on those that `--gpu` demands."""

import pytest

from runtime.providers.device import VERSION
from tests.gpus import PROGRAMS, need_gpu
from tests.programs import build_only


@pytest.fixture(scope="session", params=PROGRAMS)
def provider(request):
    return need_gpu(request.param, request.config)


@pytest.fixture
def own_programs_only(provider, monkeypatch):
    build_only(monkeypatch, provider)


@pytest.fixture(scope="session")
def best(provider):
    """The program that a load takes."""
    return "webgpu" if provider == "webgpu" and VERSION < (1, 30) else PROGRAMS[provider][0]


@pytest.fixture(
    scope="session",
    params=[(provider, name) for provider in PROGRAMS for name in PROGRAMS[provider]],
    ids=lambda pair: pair[1],
)
def program(request):
    need_gpu(request.param[0], request.config)
    return request.param[1]
