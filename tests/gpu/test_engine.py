"""Graphs and buffers on a real GPU provider, against the CPU. Sessions there never fall back to it."""

from dataclasses import replace

import numpy as np
import pytest

from export.build import build
from export.graphs.targets import TARGETS
from runtime.engine import sequence
from runtime.generation import decoder as decoder_module
from tests.checkpoints import llama, mean_kl, reference, save_random
from tests.histories import check_overflow, check_repeatable, eager, logits_of, save_overflowing
from tests.programs import LIKELIEST, check_guesses, logits_in_calls, open_program, random_tokens, self_test_error


def test_every_width_matches_the_cpu(random_bundle, program):
    calls = [5, 400, 1, 1, 200, 1, 100, 60, 3, 2, 19, 13]
    tokens = random_tokens(sum(calls))
    found = logits_in_calls(open_program(random_bundle, program, 900), tokens, calls)
    expected = logits_in_calls(open_program(random_bundle, "cpu-plain"), tokens, [len(tokens)])
    stretches = (np.split(logits, np.cumsum(calls)[:-1]) for logits in (expected, found))
    assert max(map(mean_kl, *stretches, strict=True)) < 2e-3


def test_a_float_bundle_matches_transformers_on_a_repeated_token(make_bundle, random_checkpoint, best):
    found = logits_in_calls(open_program(make_bundle(random_checkpoint, "none"), best, 160), [42] * 130, [128, 1, 1])
    assert mean_kl(reference(random_checkpoint)([42] * 130), found) < 1e-4


def test_rejected_guesses_leave_no_trace_while_the_caches_grow(random_bundle, program, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 16)
    decoder = open_program(random_bundle, program, 32)
    if not decoder.runner.program.speculates:
        pytest.skip("this program takes no guesses")
    check_guesses(decoder, random_bundle, random_tokens(6), 26)
    assert decoder.sequence.capacity == 32


@pytest.mark.parametrize("rows", [5, 24, 70])
def test_caches_change_size_without_passing_through_the_host(random_bundle, program, monkeypatch, rows):
    runner = open_program(random_bundle, program, 32).runner
    device, port = runner.device, next(iter(runner.program.caches.values()))
    old = np.random.default_rng(0).normal(size=port.shape(24)).astype(port.dtype)
    caches = {"keys": device.allocate(old.copy())}
    with monkeypatch.context() as patch:
        patch.setattr(device, "read", None)
        resized = device.resize(runner.program, caches, rows, kept=5)["keys"]
    new = device.read(resized)
    assert (new.shape, np.isfinite(new).all()) == (port.shape(rows), True)
    np.testing.assert_array_equal(new[:, :, :5], old[:, :, :5])


def test_logits_equal_those_of_a_cold_start_to_the_last_bit(random_bundle, best, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 32)
    warm, fresh = (eager(random_bundle, best, 100, fast=True, widest=64) for _ in range(2))
    check_repeatable(warm, fresh, requests=8, longest=25)


def test_a_short_request_leaves_a_long_history_on_the_device(random_bundle, best, monkeypatch):
    monkeypatch.setattr(decoder_module, "LONGEST_ASIDE", 16)
    decoder, history = open_program(random_bundle, best, 64, budget=0, widest=16), random_tokens(40)
    title, expected = (logits_of(decoder.generate(prompt, LIKELIEST, 3)) for prompt in ([7, 8], history))
    reply = list(decoder.generate(history[:-1], LIKELIEST, 1))
    assert (logits_of(decoder.generate([7, 8], LIKELIEST, 3)), len(reply)) == (title, 1)
    resumed = decoder.generate(history, LIKELIEST, 3)
    assert (list(resumed), resumed.reused) == ([token for token, _ in expected], 39)


def test_an_activation_beyond_float16_gives_the_cpus_reply_and_harms_no_other(make_bundle, best, tmp_path):
    check_overflow(make_bundle(save_overflowing(tmp_path), "rtn"), best, fast=True, widest=16)


@pytest.mark.parametrize("options", [{"max_size": "1GB"}, {"block": 128}, {"block": 16}], ids=str)
def test_other_formats_and_matrices_in_slabs_pass_the_self_test(tmp_path, monkeypatch, best, options):
    monkeypatch.setitem(TARGETS, "dml", replace(TARGETS["dml"], slab=100 * 64))
    checkpoint = save_random(llama(num_hidden_layers=1), tmp_path / "checkpoint")
    build(checkpoint, tmp_path / "bundle", quant="rtn", calibration_tokens=512, check=False, **options)
    assert self_test_error(tmp_path / "bundle", best, widths=[1, 16], fast=True) < 0.01
