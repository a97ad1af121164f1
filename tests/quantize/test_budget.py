from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize.budget import allocate, choices


def problem(sensitivities):
    sizes = {name: {form: form.nbytes(8, 256) for form in choices(256)} for name in sensitivities}
    # As in real matrices, each bit per weight quarters the error.
    costs = {
        name: {form: k * 4 ** -(size / 256) for form, size in sizes[name].items()} for name, k in sensitivities.items()
    }
    return sizes, costs


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from("abc"), st.floats(1, 1000), min_size=1), st.floats(0, 1.1))
def test_the_choice_fits_and_is_the_best_one(sensitivities, generosity):
    sizes, costs = problem(sensitivities)
    budget = int(sum(min(each.values()) for each in sizes.values()) * (1 + generosity))
    chosen = allocate(sizes, costs, budget)

    def total(table, forms):
        return sum(table[name][form] for name, form in zip(sizes, forms, strict=True))

    best = min(total(costs, forms) for forms in product(*sizes.values()) if total(sizes, forms) <= budget)
    assert total(sizes, chosen.values()) <= budget
    assert total(costs, chosen.values()) == pytest.approx(best)


def test_the_sensitive_matrix_gets_the_bits():
    sizes, costs = problem({"dull": 1, "sensitive": 1000, "idle": 0})
    chosen = allocate(sizes, costs, 4300)
    assert [form.bits for form in chosen.values()] == [4, 8, 4]


@pytest.mark.parametrize(("columns", "blocks"), [(1024, {16, 32, 64, 128}), (576, {16, 32, 64}), (100, {16, 32})])
def test_large_blocks_are_offered_only_where_they_divide_the_width(columns, blocks):
    assert {form.block for form in choices(columns)} == blocks
