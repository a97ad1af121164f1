"""Graphs and buffers on a real GPU provider, against the CPU. Sessions there never fall back to it."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from export.build import build
from export.graphs.targets import TARGETS
from runtime import DeltaportError, Model
from runtime.engine import sequence
from runtime.generation.sampling import Sampling
from tests.checkpoints import llama, mean_kl, qwen, reference, save_random
from tests.faults import graph_file, pick_the_smallest, swap_operator
from tests.gpus import PROGRAMS
from tests.programs import Oracle, logits_in_calls, open_program, random_tokens, self_test_error

GREEDY = Sampling(temperature=0)


def test_every_width_matches_the_cpu(random_bundle, program):
    calls = [5, 400, 1, 1, 200, 1, 100, 60, 3, 2, 19, 13]
    tokens = random_tokens(sum(calls))
    found = logits_in_calls(open_program(random_bundle, program, 900), tokens, calls)
    expected = logits_in_calls(open_program(random_bundle, "cpu-plain"), tokens, [len(tokens)])
    stretches = (np.split(logits, np.cumsum(calls)[:-1]) for logits in (expected, found))
    assert max(map(mean_kl, *stretches)) < 2e-3


def test_a_float_bundle_matches_transformers_on_a_repeated_token(make_bundle, random_checkpoint, best):
    found = logits_in_calls(open_program(make_bundle(random_checkpoint, "none"), best, 160), [42] * 130, [128, 1, 1])
    assert mean_kl(reference(random_checkpoint)([42] * 130), found) < 1e-4


def test_rejected_guesses_and_growing_caches_change_no_token(random_bundle, best, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 16)
    decoder, prompt = open_program(random_bundle, best, 32), random_tokens(6)
    expected = list(open_program(random_bundle, "cpu-plain").generate(prompt, GREEDY, 26))
    decoder.speculator = Oracle(expected, seed=1)
    generation = decoder.generate(prompt, GREEDY, 26)
    assert list(generation) == expected
    assert (generation.guessed > 5, decoder.sequence.capacity) == (True, 32)


@pytest.mark.parametrize("options", [{"max_size": "1GB"}, {"block": 128}, {"block": 16}], ids=str)
def test_other_formats_and_a_head_in_slabs_pass_the_self_test(tmp_path, monkeypatch, best, options):
    monkeypatch.setitem(TARGETS, "dml", replace(TARGETS["dml"], head_slab=100 * 64))
    checkpoint = save_random(llama(num_hidden_layers=1), tmp_path / "checkpoint")
    build(checkpoint, tmp_path / "bundle", quant="rtn", calibration_tokens=512, check=False, **options)
    assert self_test_error(tmp_path / "bundle", best, widths=[1, 16], fast=True) < 0.01


@pytest.fixture(scope="module")
def one_layer(make_bundle, tmp_path_factory):
    config = qwen(num_hidden_layers=1, layer_types=["linear_attention"])
    return make_bundle(save_random(config, tmp_path_factory.mktemp("one")), "rtn")


def test_the_self_test_falls_back_to_the_plain_graphs(one_layer, provider, best, tmp_path):
    first, second = PROGRAMS[provider]
    if best != first:
        pytest.skip("this ONNX Runtime has only one program for the provider")
    folder = shutil.copytree(one_layer, tmp_path / "bündel 模型")
    swap_operator(graph_file(folder, first, "body"))
    model = Model.load(folder, provider, 32)
    assert model.provider == provider
    assert f"'{second}', because the graphs '{first}' compute wrong logits" in model.notes[0]
    assert np.isfinite(model.logits([1])).all()


def test_wrong_candidates_fail_the_self_test_and_a_named_provider_does_not_fall_back(one_layer, provider, tmp_path):
    folder = shutil.copytree(one_layer, tmp_path / "bundle")
    for name in PROGRAMS[provider]:
        pick_the_smallest(graph_file(folder, name, "head"))
    with pytest.raises(DeltaportError, match=r"cannot use .* compute wrong logits"):
        Model.load(folder, provider, 32)


def test_an_adapter_is_chosen_by_name_and_an_unknown_one_is_refused(one_layer, provider):
    name = Model.load(one_layer, provider, 32).adapter
    assert Model.load(one_layer, provider, 32, adapter=name[:5].upper()).adapter == name
    with pytest.raises(DeltaportError, match="there is no adapter 9"):
        Model.load(one_layer, provider, adapter=9)
