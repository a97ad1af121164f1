"""Graphs and buffers on real DirectML, against the CPU. Sessions there never fall back to it."""

import shutil

import numpy as np
import pytest

from export.build import build
from export.graphs import model as traced
from runtime import Model, engine, selftest
from runtime.generation.sampling import Sampling
from tests.checkpoints import llama, mean_kl, qwen, reference, save_random
from tests.faults import swap_operator
from tests.programs import Oracle, logits_in_calls, open_program, random_tokens

GREEDY = Sampling(temperature=0)


@pytest.mark.parametrize("program", ["dml", "dml-plain"])
def test_every_width_matches_the_cpu(random_bundle, program):
    tokens, calls = random_tokens(300), [5, 200, 1, 1, 60, 1, 19, 13]
    found = logits_in_calls(open_program(random_bundle, program, 300), tokens, calls)
    expected = logits_in_calls(open_program(random_bundle, "cpu-plain"), tokens, [300])
    stretches = (np.split(logits, np.cumsum(calls)[:-1]) for logits in (expected, found))
    assert max(map(mean_kl, *stretches)) < 2e-3


def test_a_float_bundle_matches_transformers_on_a_repeated_token(make_bundle, random_checkpoint):
    found = logits_in_calls(open_program(make_bundle(random_checkpoint, "none"), "dml", 160), [42] * 130, [128, 1, 1])
    assert mean_kl(reference(random_checkpoint)([42] * 130), found) < 1e-4


def test_rejected_guesses_and_growing_caches_change_no_token(random_bundle, monkeypatch):
    monkeypatch.setattr(engine, "FIRST_CAPACITY", 16)
    decoder, prompt = open_program(random_bundle, "dml", 32), random_tokens(6)
    expected = list(open_program(random_bundle, "cpu-plain").generate(prompt, GREEDY, 26))
    decoder.speculator = Oracle(expected, seed=1)
    generation = decoder.generate(prompt, GREEDY, 26)
    assert list(generation) == expected
    assert (generation.guessed > 5, decoder.engine.capacity) == (True, 32)


@pytest.mark.parametrize("options", [{"max_size": "1GB"}, {"block": 128}, {"block": 16}], ids=str)
def test_other_formats_and_a_head_in_slabs_pass_the_self_test(tmp_path, monkeypatch, options):
    monkeypatch.setattr(traced, "SLAB_WEIGHTS", 100 * 64)
    checkpoint = save_random(llama(num_hidden_layers=1), tmp_path / "checkpoint")
    build(checkpoint, tmp_path / "bundle", quant="rtn", calibration_tokens=512, check=False, **options)
    assert selftest.error(open_program(tmp_path / "bundle", "dml", 32).engine) < 0.01


def test_the_self_test_falls_back_to_the_plain_graphs(make_bundle, tmp_path):
    bundle = make_bundle(
        save_random(qwen(num_hidden_layers=1, layer_types=["linear_attention"]), tmp_path / "q"), "rtn"
    )
    folder = shutil.copytree(bundle, tmp_path / "bündel 模型")
    swap_operator(folder / "dml-body-1.onnx")
    model = Model.load(folder, "dml", 32)
    assert model.provider == "dml"
    assert "'dml-plain', because the graphs 'dml' compute wrong logits" in model.notes[0]
    assert np.isfinite(model.logits([1])).all()
