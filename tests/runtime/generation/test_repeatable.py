"""A greedy or seeded request gets the same reply, whatever came before it and whatever the clock says."""

import subprocess
import sys

import numpy as np
import pytest

from runtime import Conversation, Model
from runtime.engine import pace, sequence
from runtime.engine.trial import Attempt, Trial
from tests.checkpoints import llama, save_random
from tests.families import checkpoint_of
from tests.histories import (
    END_OF_TURN,
    GREEDY,
    check_overflow,
    check_repeatable,
    eager,
    logits_of,
    save_overflowing,
    turns,
)
from tests.programs import random_tokens


@pytest.fixture(scope="module", params=["with a draft layer", "attention only"])
def bundle(request, make_bundle, tmp_path_factory):
    if request.param == "attention only":
        return make_bundle(save_random(llama(), tmp_path_factory.mktemp("llama")), "rtn")
    return make_bundle(checkpoint_of("qwen3.5-moe", tmp_path_factory), "rtn")


@pytest.mark.parametrize(
    ("program", "budget"), [("cpu-fused", 2**30), ("cpu", 200_000), ("dml", 2**30), ("webgpu", 2**30)]
)
def test_logits_equal_those_of_a_cold_start_to_the_last_bit(bundle, program, budget, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 32)
    warm, fresh = (eager(bundle, program, 400, provider="cpu", budget=budget, fast=True) for _ in range(2))
    check_repeatable(warm, fresh, requests=40, longest=90)


@pytest.mark.parametrize("guessed_before", [True, False])
def test_a_saved_state_gives_the_same_bits_in_another_process(bundle, guessed_before):
    first, second, fresh = (eager(bundle, "cpu", 200) for _ in range(3))
    if not guessed_before:
        first.drafter = first.speculator = None
    prompt = [*random_tokens(30, below=4), END_OF_TURN, 1]
    later = [*prompt, *first.generate(prompt, GREEDY, 8, marks=turns(prompt)), END_OF_TURN, 3, 1, END_OF_TURN, 1]
    assert second.import_state(first.export_state(later))
    generation = second.generate(later, GREEDY, 12, marks=turns(later))
    assert logits_of(generation) == logits_of(fresh.generate(later, GREEDY, 12, marks=turns(later)))
    assert generation.reused == (31 if guessed_before or not second.drafter else 0)


def test_only_the_first_load_reads_a_clock(bundle, monkeypatch):
    costs = Model.load(bundle, "cpu").decoder.speculator._costs
    assert costs != pace.Costs()
    subprocess.run([sys.executable, "-m", "runtime.doctor", bundle, "--provider=cpu"], check=True, capture_output=True)
    monkeypatch.setattr(pace, "perf_counter", None)
    assert Model.load(bundle, "cpu").decoder.speculator._costs == costs


@pytest.mark.parametrize(
    ("program", "seconds", "stands"), [("dml", 0.07, True), ("dml", 0.04, False), ("x", 0.1, False)]
)
def test_a_new_trial_replaces_only_one_that_was_far_off(program, seconds, stands):
    earlier = Trial(attempts=(Attempt(program="dml", seconds={1: 0.1}),))
    assert Trial(attempts=(Attempt(program=program, seconds={1: seconds}),)).confirms(earlier) == stands


def test_smollm2_gives_one_reply_of_200_tokens(make_bundle, smollm_checkpoint):
    model = Model.load(make_bundle(smollm_checkpoint, "rtn"), "cpu")
    chat = Conversation(model, max_tokens=20, temperature=0)
    with chat.ask("Name a lighthouse.") as reply:
        reply.read()
    messages, replies = [*chat.messages, {"role": "user", "content": "Tell a long story about its keeper."}], set()
    endless = dict.fromkeys(model.bundle.manifest.chat.stop_tokens, -100)  # where it would stop differs by machine
    for attempt in range(4):
        replies.add((reply := model.chat(messages, 200, temperature=0, logit_bias=endless)).read().content)
        assert (reply.reused > 0) == (attempt != 2)
        if attempt == 1:
            model.decoder.prefixes.clear()
    assert (len(replies), len(reply.tokens)) == (1, 200)


@pytest.mark.parametrize("program", ["dml", "webgpu-fused", "webgpu"])
def test_an_activation_beyond_float16_gives_the_cpus_reply_and_harms_no_other(program, make_bundle, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "overflowing"
    with np.errstate(all="ignore"):
        check_overflow(
            make_bundle(folder if folder.exists() else save_overflowing(folder), "rtn"), program, provider="cpu"
        )
