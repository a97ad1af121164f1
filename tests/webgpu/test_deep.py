"""The graph that decodes deep in a context."""

import numpy as np
import pytest

from runtime.engine import sequence
from tests.checkpoints import llama, mean_kl, reference, save_random
from tests.histories import check_repeatable, eager
from tests.programs import check_leaps, logits_in_calls, open_program, random_tokens


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    config = llama(num_attention_heads=8, num_key_value_heads=2, max_position_embeddings=2048)
    return save_random(config, tmp_path_factory.mktemp("grouped"))


@pytest.mark.parametrize("program", ["webgpu-fused", "webgpu"])
def test_its_logits_match_transformers_while_the_caches_grow(make_bundle, grouped, program, monkeypatch):
    monkeypatch.setattr(sequence, "DEEP", 400)
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 256)
    decoder = open_program(make_bundle(grouped, "none"), program, 1500)
    calls = [398, 1, 1, 1, 1, 3, 1, 105, 1, 1, 1, 1, 600, 1, 1]
    tokens = random_tokens(sum(calls))
    found, expected = logits_in_calls(decoder, tokens, calls), reference(grouped)(tokens)
    assert max(mean_kl(expected[end - 1], found[end - 1]) for end in np.cumsum(calls)) < 2e-3
    assert any("deep" in call for call in decoder.sequence.calls)


def test_leaps_into_it_change_no_token(make_bundle, grouped, monkeypatch):
    monkeypatch.setattr(sequence, "DEEP", 30)
    check_leaps(make_bundle(grouped, "rtn"), "webgpu", monkeypatch)


def test_its_logits_equal_those_of_a_cold_start_to_the_last_bit(make_bundle, grouped, monkeypatch):
    monkeypatch.setattr(sequence, "DEEP", 20)
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 32)
    warm, fresh = (eager(make_bundle(grouped, "rtn"), "webgpu", 600, fast=True, widest=64) for _ in range(2))
    check_repeatable(warm, fresh, requests=5, longest=300)
