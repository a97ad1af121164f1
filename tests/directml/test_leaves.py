"""The draft layer's runners-up, in the rows that a verifying call would pad."""

from tests.drafts import check_guess_after_a_leaf, check_leaves
from tests.programs import open_program


def test_runners_up_are_verified_as_leaves(drafting, make_bundle):
    checkpoint, expected = drafting
    decoder = open_program(make_bundle(checkpoint, "none"), "dml", 64)
    check_leaves(decoder, checkpoint)
    check_guess_after_a_leaf(decoder, expected)
