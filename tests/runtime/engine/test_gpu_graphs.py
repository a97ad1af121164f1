"""The GPU programs' graphs and buffers on the CPU provider, so that a machine without a GPU covers them."""

import shutil

import numpy as np
import pytest

from runtime.engine import sequence
from runtime.engine.graphs import Graphs
from tests.checkpoints import mean_kl, reference
from tests.families import FAMILIES, checkpoint_of
from tests.faults import graph_file, pick_the_smallest
from tests.programs import (
    check_guesses,
    check_leaps,
    logits_in_calls,
    open_program,
    random_tokens,
    self_test_error,
)

PROGRAMS = ["dml", "dml-plain", "webgpu-fused", "webgpu", "webgpu-plain"]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_the_cpus_own_program(family, program, make_bundle, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 64)
    bundle, calls = make_bundle(checkpoint_of(family, tmp_path_factory), "rtn"), [5, 1, 1, 200, 1, 60, 3, 2, 1]
    tokens = random_tokens(sum(calls))
    expected = logits_in_calls(open_program(bundle, "cpu-plain"), tokens, [len(tokens)])
    assert mean_kl(expected, logits_in_calls(open_program(bundle, program, provider="cpu"), tokens, calls)) < 2e-3


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_prompt_of_any_length_may_fill_the_context(make_bundle, random_checkpoint, program):
    """Padding must stay within the caches, so the last calls are narrower."""
    bundle, tokens = make_bundle(random_checkpoint, "none"), random_tokens(150)
    expected = reference(random_checkpoint)(tokens)
    for context in (2, 17, 70, 150):
        decoder = open_program(bundle, program, context, provider="cpu")
        found = logits_in_calls(decoder, tokens, [context // 2, context - context // 2])
        assert (mean_kl(expected[:context], found) < 1e-4, decoder.sequence.capacity) == (True, context)


@pytest.mark.parametrize("program", ["dml", "webgpu-fused", "webgpu"])
def test_rejected_guesses_leave_no_trace(random_bundle, program):
    check_guesses(open_program(random_bundle, program, provider="cpu"), random_bundle, random_tokens(20), 60)


@pytest.mark.parametrize("program", ["webgpu-fused", "webgpu"])
def test_leaps_change_no_token(random_bundle, program, monkeypatch):
    check_leaps(random_bundle, program, monkeypatch, provider="cpu")


@pytest.mark.parametrize("quant", ["rtn", "none"])
def test_the_devices_embeddings_equal_the_hosts(make_bundle, random_checkpoint, quant):
    bundle, tokens = make_bundle(random_checkpoint, quant), random_tokens(50)
    host, device = (open_program(bundle, "webgpu", provider="cpu", fast=fast) for fast in (False, True))
    np.testing.assert_array_equal(logits_in_calls(host, tokens, [50]), logits_in_calls(device, tokens, [50]))


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_self_test_passes_until_the_candidates_are_wrong(random_bundle, program, tmp_path):
    folder = shutil.copytree(random_bundle, tmp_path / "bundle")
    assert self_test_error(folder, program, provider="cpu", fast=True) < 0.01
    pick_the_smallest(graph_file(folder, program, "head"))
    assert self_test_error(folder, program, provider="cpu") == np.inf


@pytest.mark.parametrize("program", ["webgpu-fused", "webgpu"])
def test_the_self_test_notices_a_device_that_ignores_a_constraint(random_bundle, program, monkeypatch):
    recall = Graphs.recall
    monkeypatch.setattr(Graphs, "recall", lambda graphs, values, name: recall(graphs, 0 * values, name))
    assert self_test_error(random_bundle, program, widths=[1], provider="cpu", fast=True) == np.inf
