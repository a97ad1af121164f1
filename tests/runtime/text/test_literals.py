import pytest

from runtime.text.tools.literals import read_literal


@pytest.mark.parametrize("depth", [200, 50_000, 500_000])
def test_a_deeply_nested_value_is_refused(depth):
    with pytest.raises(ValueError, match="nested"):
        read_literal("[" * depth + "]" * depth)
