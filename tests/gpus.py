"""Which GPU providers the tests can use."""

from pathlib import Path

import pytest

from runtime.bundle import Bundle
from runtime.errors import DeltaportError
from runtime.providers.device import Wishes
from runtime.providers.table import PROVIDERS

PROGRAMS = {"dml": ["dml", "dml-plain"], "webgpu": ["webgpu-fused", "webgpu", "webgpu-plain"]}
DATA = Path(__file__).parent / "runtime" / "data"


def need_gpu(provider, config):
    """With `--gpu`, the named providers must work, and the others are skipped."""
    if demanded := config.getoption("gpu"):
        if provider not in demanded:
            pytest.skip(f"--gpu does not name {provider}")
        return provider
    try:
        adapter = PROVIDERS[provider](Bundle.open(DATA / "bundle-v1"), Wishes()).adapter
    except DeltaportError as error:
        pytest.skip(f"needs a GPU for {provider}: {error}")
    if adapter.software:
        pytest.skip(f"{adapter.name} is a software adapter, which needs --gpu {provider}")
    return provider
