"""Counts of GPU work, which do not vary from run to run."""

from dataclasses import replace
from operator import attrgetter

import pytest

from runtime import Model
from runtime.engine.memory import needed_bytes
from runtime.generation.sampling import Sampling
from runtime.providers.adapters import choose_adapter, list_adapters, usable_bytes
from tests.checkpoints import qwen, save_random
from tests.programs import open_program

KINDS = ["linear_attention", "full_attention"]


def one_token(gpu_work, generation):
    """The work for a token, once both sets of state buffers have been used."""
    for _ in range(3):
        next(generation)
    with gpu_work() as work:
        next(generation)
    return work


def test_a_token_of_the_tiny_checkpoint(gpu_work, tiny_bundle):
    sampling = Model.load(tiny_bundle, "cpu").sampling()
    with gpu_work() as loading:
        work = one_token(gpu_work, open_program(tiny_bundle, "dml", 2048).generate([5], sampling, 9))
    assert 0 < work["dispatches"] <= 430
    assert 0 < work["copied_bytes"] <= 4096
    assert work["allocated_bytes"] == 0
    assert loading["allocated_bytes"] < 2.5 * (tiny_bundle / "weights.bin").stat().st_size


def test_a_token_at_the_widths_of_qwen3_5_0_8b(gpu_work, make_bundle, tmp_path):
    """Four of the 24 layers, which repeat. The full model's head takes 50 dispatches more than this small one."""
    widths = {"hidden_size": 1024, "intermediate_size": 3584, "head_dim": 256, "num_attention_heads": 8}
    scan = {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128}
    config = qwen(num_hidden_layers=4, layer_types=None, linear_value_head_dim=128, **widths, **scan)
    decoder = open_program(make_bundle(save_random(config, tmp_path), "rtn", only="dml"), "dml", 2048)
    work = one_token(gpu_work, decoder.generate([5], Sampling(top_k=20, presence_penalty=1.5), 9))
    assert 0 < work["dispatches"] <= 230
    assert work["copied_bytes"] <= 4096


@pytest.fixture(scope="module")
def wide_bundle(make_bundle, tmp_path_factory):
    """Weights that outweigh all activations."""
    config = qwen(hidden_size=256, intermediate_size=256, vocab_size=16384, tie_word_embeddings=True)
    return make_bundle(save_random(config, tmp_path_factory.mktemp("wide")), "none", only="dml")


def test_graphs_share_one_copy_of_the_weights(gpu_work, wide_bundle):
    with gpu_work() as work:
        decoder = open_program(wide_bundle, "dml", 64)
        for prompt in ([1] * 5, [2] * 40):
            list(decoder.generate(prompt, Sampling(0), 2))
    assert 1 < work["allocated_bytes"] / (wide_bundle / "weights.bin").stat().st_size < 1.3


def test_the_scratch_memory_of_a_prompt_does_not_grow_with_the_layers(gpu_work, make_bundle, tmp_path):
    def scratch(layers):
        config = qwen(num_hidden_layers=layers, layer_types=["linear_attention"] * layers)
        decoder = open_program(make_bundle(save_random(config, tmp_path / str(layers)), "rtn", only="dml"), "dml", 300)
        decoder.runner.read(decoder.sequence, [1]).scores()
        with gpu_work() as work:
            decoder.runner.read(decoder.sequence, [1] * 128).scores()
        return work["allocated_bytes"]

    assert 0 < scratch(6) < 1.3 * scratch(2)


def test_both_sets_of_states_share_the_scratch_memory_of_each_width(gpu_work, make_bundle, tmp_path):
    config = qwen(hidden_size=256, intermediate_size=2048, num_hidden_layers=2, layer_types=KINDS)
    decoder = open_program(make_bundle(save_random(config, tmp_path), "rtn", only="dml"), "dml", 600)
    for width in (1, 128):
        with gpu_work() as first:
            decoder.runner.read(decoder.sequence, [1] * width).scores()
        with gpu_work() as later:
            for _ in range(3):
                decoder.runner.read(decoder.sequence, [1] * width).scores()
        assert later["allocated_bytes"] < 0.05 * first["allocated_bytes"]


def test_the_doctors_estimate_agrees_with_what_is_allocated(gpu_work, make_bundle, tmp_path):
    config = qwen(hidden_size=256, intermediate_size=1024, num_hidden_layers=2, layer_types=KINDS)
    bundle = make_bundle(save_random(config, tmp_path), "rtn", only="dml")
    with gpu_work() as work:
        runner, sequence = attrgetter("runner", "sequence")(open_program(bundle, "dml", 2048))
        for width in (1, 1, 16, 16, 64, 64, 512, 512):
            runner.read(sequence, [1] * width).scores()
    estimate = needed_bytes(runner.device.bundle.manifest, runner.program, 2048)
    print(f"{estimate >> 20} MiB estimated, {work['allocated_bytes'] >> 20} allocated")
    assert 0.7 < estimate / work["allocated_bytes"] < 1.4


def test_an_adapter_that_shares_the_cpus_memory_may_use_it(needs_directml):
    adapter = replace(choose_adapter(list_adapters(), None), dedicated_bytes=1, shared_bytes=2)
    assert usable_bytes(adapter) == (3 if "llvmpipe" in adapter.name else pytest.skip("needs the software device"))


def test_a_large_context_costs_nothing_until_used_and_conversations_allocate_nothing(gpu_work, random_bundle):
    costs = []
    for context in (2048, 32768):
        with gpu_work() as work:
            decoder = open_program(random_bundle, "dml", context)
            for first in range(4):
                list(decoder.generate([first, 2, 3], Sampling(0), 3, marks={1}))
        costs.append((work["dispatches"], work["allocated_bytes"], work["copied_bytes"]))
    assert costs[0] == costs[1]
    with gpu_work() as work:
        for first in range(4, 24):
            list(decoder.generate([first, 2, 3], Sampling(0), 3, marks={1}))
    assert work["allocated_bytes"] == 0
