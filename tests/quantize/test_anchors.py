import pytest
import torch

from quantize.anchors import FORMAT, Anchors, likelihoods
from quantize.rounding import round_to_nearest

ROWS = 4200


def stored(table, text=()):
    """The table as a bundle would hold it."""
    anchors = Anchors.choose(lambda rows: table[rows], likelihoods(ROWS, torch.tensor(text, dtype=torch.long)))
    rest = table.clone()
    places = torch.cat([anchors.subtract(rest[rows], rows) for rows in (slice(0, 999), slice(999, None))])
    return round_to_nearest(rest, FORMAT).dequantize() + anchors.matrix.dequantize(places), rest


def errors(found, table):
    return (found - table).square().sum(1)


@pytest.mark.parametrize("seed", range(4))
def test_no_row_is_further_from_its_anchor_than_from_zero(seed):
    torch.manual_seed(seed)
    table = (torch.randn(ROWS, 40) + seed * torch.randn(40)) * torch.randn(ROWS, 1).exp()
    table[-50:] = 0
    found, rest = stored(table)
    assert (rest.norm(dim=1) <= table.norm(dim=1) * 1.0001).all()
    assert not found[-50:].any()


def test_the_first_tokens_and_those_that_a_text_repeats_get_twice_the_bits():
    table = torch.randn(ROWS, 64, generator=torch.Generator().manual_seed(0))
    gains = errors(round_to_nearest(table, FORMAT).dequantize(), table) / errors(stored(table, [4000] * 9)[0], table)
    assert gains[[*range(500), 4000]].min() > 50
    assert gains[3000:4000].median() < 2


def test_rare_tokens_gain_by_what_they_have_in_common():
    torch.manual_seed(0)
    table = torch.randn(ROWS, 64) + 2 * torch.randn(20, 64)[torch.randint(20, (ROWS,))]
    plain = round_to_nearest(table, FORMAT).dequantize()
    assert errors(stored(table)[0], table)[2000:].mean() < 0.3 * errors(plain, table)[2000:].mean()
