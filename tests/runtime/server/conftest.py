import pytest

from runtime import Model
from tests.runtime.scripted import scripted_model, serving
from tests.runtime.server.wire import script


@pytest.fixture(scope="module")
def model():
    return scripted_model(script, context=2000)


@pytest.fixture(scope="module")
def url(model):
    with serving(model) as url:
        yield url


@pytest.fixture(scope="module")
def tiny_url(tiny_bundle):
    with Model.load(tiny_bundle, "cpu") as model, serving(model) as url:
        yield url
