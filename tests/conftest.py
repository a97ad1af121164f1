import gc
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import pytest

from runtime.receipts import CACHE_VARIABLE


def pytest_addoption(parser):
    parser.addoption("--gpu", action="append", choices=["dml", "webgpu"], help="test this provider, which must work")


def pytest_collection_finish():
    """Spares the garbage collector, which every build and GPU test calls, a walk through the imported modules."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or PyTorch's extensions report leaks as they exit


@pytest.fixture(scope="session", autouse=True)
def private_receipts(tmp_path_factory):
    """Keeps remembered trials, digests and models out of the user's folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        patch.setenv("DELTAPORT_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of trained checkpoints and texts that docs/contributing.md describes."""
    if not (folder := os.environ.get("DELTAPORT_TEST_DATA")):
        pytest.skip("needs the trained test checkpoint: set DELTAPORT_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_checkpoint(data):
    return data / "checkpoints" / "tiny-qwen3.5"


@pytest.fixture(scope="session")
def smollm_checkpoint():
    from huggingface_hub import try_to_load_from_cache

    weights = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("needs HuggingFaceTB/SmolLM2-135M-Instruct in the Hugging Face cache")
    return Path(weights).parent


@pytest.fixture(scope="session")
def random_checkpoint(tmp_path_factory):
    from tests.checkpoints import qwen, save_random

    return save_random(qwen(), tmp_path_factory.mktemp("random"))


@pytest.fixture(scope="session")
def drafting(tmp_path_factory):
    from tests.drafts import save_drafting

    return save_drafting(tmp_path_factory.mktemp("drafting"))


@pytest.fixture(scope="session")
def seeing_checkpoint(tmp_path_factory):
    from tests.sights import save_seeing

    return save_seeing(tmp_path_factory.mktemp("seeing", numbered=False))


@pytest.fixture(scope="module")
def cpu_programs_only():
    """For modules whose own builds never reach a GPU. Tracing its graphs is most of a small build."""
    from tests.programs import build_only

    with pytest.MonkeyPatch.context() as patch:
        build_only(patch, "cpu")
        yield


@pytest.fixture(scope="session")
def make_bundle(tmp_path_factory):
    """Builds a checkpoint once for each setting, without Olive and the closing report. Tests must not change a bundle.

    Processes share their bundles if DELTAPORT_TEST_BUNDLES names a folder, which must be emptied when the code changes.
    """
    from export.build import build
    from runtime.providers.table import PROVIDERS
    from tests.checkpoints import fingerprint
    from tests.programs import build_only

    shelf = Path(os.environ.get("DELTAPORT_TEST_BUNDLES") or tmp_path_factory.mktemp("bundles")).resolve()

    @cache
    def make(checkpoint, quant, format="bundle", only=None):
        """With `only`, it has the programs of that provider and of the CPU."""
        folder = shelf / fingerprint(checkpoint) / (only or format) / quant
        if not folder.exists():
            own = folder.with_name(uuid4().hex)
            with pytest.MonkeyPatch.context() as patch:
                build_only(patch, *[only] if only else PROVIDERS)  # also under `cpu_programs_only`
                build(checkpoint, own, quant=quant, format=format, olive=False, check=False)
            with suppress(OSError):  # another process was quicker
                own.rename(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_bundle(make_bundle, tiny_checkpoint):
    return make_bundle(tiny_checkpoint, "awq")


@pytest.fixture(scope="session")
def random_bundle(make_bundle, random_checkpoint):
    return make_bundle(random_checkpoint, "rtn")


@pytest.fixture(scope="session")
def seeing_bundle(make_bundle, seeing_checkpoint):
    return make_bundle(seeing_checkpoint, "rtn")


@pytest.fixture(autouse=True)
def free_gpu_memory(request):
    """A software device takes gigabytes for a model, which must not wait for the collector."""
    yield
    if request.config.getoption("gpu"):
        gc.collect()
