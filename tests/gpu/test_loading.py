"""Loading on a real GPU provider: its trial, its programs and its adapters."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from runtime import DeltaportError, Model
from tests.checkpoints import qwen, save_random
from tests.faults import graph_file, pick_the_smallest, swap_operator
from tests.gpus import PROGRAMS


@pytest.fixture(scope="module")
def one_layer(make_bundle, tmp_path_factory):
    config = qwen(num_hidden_layers=1, layer_types=["linear_attention"])
    return make_bundle(save_random(config, tmp_path_factory.mktemp("one")), "rtn")


def test_the_self_test_falls_back_to_the_plain_graphs(one_layer, provider, best, tmp_path):
    first, second, *_ = PROGRAMS[provider]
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


def test_a_model_loads_runs_and_closes_while_another_thread_runs_a_second(one_layer, provider):
    def visit():
        with Model.load(one_layer, provider, 32) as other:
            return other.logits([1])

    with Model.load(one_layer, provider, 32) as model, ThreadPoolExecutor(1) as thread:
        expected, visitor = model.logits([1]), thread.submit(visit)
        while not visitor.done():
            assert np.array_equal(model.logits([1]), expected)
        assert np.array_equal(visitor.result(), expected)


def test_a_dropped_model_is_not_freed_in_the_middle_of_anothers_step(one_layer, provider):
    models = [Model.load(one_layer, provider, 32)]
    device = weakref.ref(models[0].decoder.runner.device)

    def step(_):
        wait([thread.submit(lambda: (models.clear(), gc.collect()))], timeout=1)
        return device() is not None

    with Model.load(one_layer, provider, 32) as other, ThreadPoolExecutor(1) as thread:
        assert other.in_turn(step)
    assert device() is None
