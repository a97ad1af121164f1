from functools import cache

import pytest

from tests.runtime.scripted import make_tokenizer
from tests.runtime.text.templates import OWN

made = cache(make_tokenizer)


@pytest.fixture
def tokenizer(request):
    """With one of our own templates, or one from the test data."""
    name = request.param
    return made(OWN.get(name) or (request.getfixturevalue("data") / name).read_text("utf-8"))
