"""The draft layer's guesses, against multi-token prediction as published."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from export import ops
from export.build import build
from export.graphs import leaves
from export.graphs.targets import TARGETS
from runtime.bundle import Bundle
from runtime.engine import shortlist
from runtime.engine.drafter import Drafter
from runtime.engine.expected import TOLERANCE
from runtime.engine.graphs import Inputs
from tests.drafts import TOKENS, check_guess_after_a_leaf, check_leaves
from tests.faults import graph_file, read_graph
from tests.programs import check_guesses, open_program, random_tokens, self_test_error

COMMON = 100


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
def test_the_guesses_are_those_of_the_published_formula(drafting, make_bundle, program):
    checkpoint, expected = drafting
    decoder = open_program(make_bundle(checkpoint, "none"), program, provider="cpu")
    drafter, guesses = Drafter(decoder.runner, decoder.sequence), []
    for token, following in pairwise(TOKENS[:-1]):
        drafter.follow(decoder.runner.read(decoder.sequence, [token]), following)
        guesses.append(drafter.guess()[0][0])
    drafter.follow_guess(TOKENS[-1])
    guesses.append(drafter.guess()[0][0])

    logits = expected[:, : decoder.runner.device.bundle.manifest.vocabulary]
    assert len(set(guesses)) > 10
    torch.testing.assert_close(logits[range(len(logits)), guesses], logits.amax(1), atol=0.02, rtol=0)


def test_runners_up_are_verified_as_leaves(drafting, make_bundle):
    checkpoint, expected = drafting
    decoder = open_program(make_bundle(checkpoint, "none"), "dml", provider="cpu")
    check_leaves(decoder, checkpoint)
    check_guess_after_a_leaf(decoder, expected)


def test_a_reply_through_leaves_has_the_logits_of_its_text(drafting, make_bundle):
    bundle = make_bundle(drafting[0], "rtn")
    decoder = open_program(bundle, "dml", provider="cpu")
    rescues = 0
    for seed in range(4):  # after a near tie, the oracle knows the rest of a reply no more
        decoder.speculator = None
        check_guesses(decoder, bundle, random_tokens(20, seed), 40)
        rescues += decoder.speculator.rescues
    assert rescues > 3


def test_the_self_test_notices_a_device_that_takes_leaves_for_a_chain(drafting, make_bundle, monkeypatch):
    bundle = make_bundle(drafting[0], "rtn")
    assert self_test_error(bundle, "dml", widths=[1, 16], provider="cpu") < 0.01
    monkeypatch.setattr(Inputs, "depths", lambda inputs, width: np.arange(width))
    assert self_test_error(bundle, "dml", widths=[1, 16], provider="cpu") > TOLERANCE


def test_a_model_with_a_recurrence_of_its_own_takes_no_leaves(drafting, tmp_path, monkeypatch):
    monkeypatch.delitem(leaves._RECURRENCES, ops.scan)
    monkeypatch.setattr("export.graphs.programs.TARGETS", {name: TARGETS[name] for name in ("dml", "cpu")})
    bundle = build(drafting[0], tmp_path / "bundle", quant="none", olive=False, check=False)
    assert not {"depths", "path"} & bundle.manifest.programs["dml"].ports.keys()
    assert self_test_error(bundle.folder, "dml", widths=[1, 16], provider="cpu") < 0.01


@pytest.fixture(scope="module")
def few_common(drafting, tmp_path_factory):
    """A bundle whose graph for guesses scores 100 tokens, and on DirectML in slabs."""
    folder = tmp_path_factory.mktemp("few") / "bundle"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("export.graphs.programs.COMMON_TOKENS", COMMON)
        patch.setitem(TARGETS, "dml", replace(TARGETS["dml"], slab=40 * 64))
        build(drafting[0], folder, quant="none", check=False)
    return folder


def test_on_directml_the_shortlist_shares_its_whole_slabs_with_the_head(few_common):
    graphs = (read_graph(graph_file(few_common, "dml", role)).graph for role in ("shortlist", "head"))
    few, every = ({port.name for port in graph.input} for graph in graphs)
    [own] = few - every
    port = Bundle.open(few_common).manifest.programs["dml"].ports[own]
    assert (len(few & every), port.tensor, port.first_row, own[-2:]) == (4, "output.weight", 96, "+4")


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
@pytest.mark.parametrize("room", [512, 3])
def test_a_guess_is_the_best_of_the_common_tokens_and_the_latest_rare_ones(
    drafting, few_common, program, room, monkeypatch
):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", COMMON)
    monkeypatch.setattr(shortlist, "RARE_TOKENS", room)
    decoder, rare_guesses = open_program(few_common, program, provider="cpu"), 0
    drafter = Drafter(decoder.runner, decoder.sequence)
    for end in range(1, len(TOKENS) - 1):
        drafter.follow(decoder.runner.read(decoder.sequence, [TOKENS[end - 1]]), TOKENS[end])
        rare = [token for token in TOKENS[1 : end + 1] if token >= COMMON][-room:]
        allowed, logits = [*range(COMMON), *rare], drafting[1][end - 1]
        assert (guess := drafter.guess()[0][0]) in allowed
        assert logits[guess] > logits[allowed].max() - 0.02
        rare_guesses += drafter.guess(lambda ids, found: found + 99 * (ids >= COMMON))[0][0] in rare
    assert rare_guesses > 15


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
def test_a_guess_after_a_whole_prompt_is_the_same(drafting, make_bundle, program):
    decoder = open_program(make_bundle(drafting[0], "none"), program, provider="cpu")
    drafter = Drafter(decoder.runner, decoder.sequence)
    for length in range(17, len(TOKENS) - 1):
        decoder.runner.rewind(decoder.sequence, 0)
        drafter.follow(decoder.runner.read(decoder.sequence, TOKENS[:length]), TOKENS[length])
        logits = drafting[1][length - 1, : decoder.runner.device.bundle.manifest.vocabulary]
        assert logits[drafter.guess()[0][0]] > logits.max() - 0.02
