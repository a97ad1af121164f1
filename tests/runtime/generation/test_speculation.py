"""The speculator's decisions, at made-up costs, and the draft layer on trained weights."""

from types import SimpleNamespace

import numpy as np
import pytest

from runtime import Model
from runtime.engine.pace import Costs
from runtime.generation.speculation import Speculator
from tests.programs import open_program, random_tokens


def simulate(text, prompt, row_cost, draft_accuracy=None, leap_cost=None):
    """The time of writing the rest of `text`, in plain steps a token. A guess of the draft layer costs 0.2."""
    random, clock, ahead = np.random.default_rng(0), SimpleNamespace(now=0.0), []

    def guess(leaning):
        clock.now += 0.2
        ahead.append(text[min(at + len(ahead), len(text) - 1)] + (random.random() > draft_accuracy))
        return [(ahead[-1], 0.6)]

    drafter = SimpleNamespace(follow=lambda call, token: ahead.clear(), follow_guess=lambda token: None, guess=guess)
    drafter.start = ahead.clear
    costs = Costs(calls={1: 1, 16: 1 + 15 * row_cost}, guess=0.2, leap=leap_cost or 1)
    speculator = Speculator(
        SimpleNamespace(width_for=int, takes_leaves=False), drafter if draft_accuracy else None, costs
    )
    for reply in range(prompt, len(text), 200):
        at, end = reply + 1, min(reply + 200, len(text))
        speculator.start(text[:reply], leap_cost is not None, None)
        while at < end:
            guesses = speculator.propose(None, text[reply:at], 1, end - at - 1).chain
            if leap_cost and not guesses and not speculator.drafting:
                clock.now += leap_cost * (count := min(8, end - at))
            else:
                count = 1 + next((i for i, token in enumerate(guesses) if token != text[at + i]), len(guesses))
                clock.now += 1 + row_cost * len(guesses)
                speculator.observe(guesses[: count - 1])
            at += count
    return clock.now / (len(text) - prompt)


COPY, NOISE = random_tokens(600, below=5000) * 2, random_tokens(1200, below=30)


def test_copied_text_is_verified_many_tokens_at_a_time():
    assert simulate(COPY, 600, row_cost=0.1) < 0.3


def test_a_good_draft_layer_stays_on():
    assert simulate(NOISE, 10, row_cost=0.05, draft_accuracy=0.9) < 0.7


@pytest.mark.parametrize(
    ("text", "row_cost", "draft_accuracy"),
    [(NOISE, 0.3, None), (NOISE, 0.3, 0.1), (NOISE, 1.0, 0.9), (COPY, 1.3, None)],
    ids=["chance matches", "a poor draft layer", "wide calls gain nothing", "wide calls lose"],
)
def test_it_turns_itself_off_where_it_loses(text, row_cost, draft_accuracy):
    assert simulate(text, 600, row_cost, draft_accuracy) < 1.05


def test_guesses_must_beat_leaps():
    assert simulate(COPY, 600, row_cost=0.1, leap_cost=0.7) < 0.3
    assert simulate(NOISE, 10, row_cost=0.05, draft_accuracy=0.9, leap_cost=0.8) < 0.7
    assert simulate(NOISE, 10, row_cost=0.3, draft_accuracy=0.7, leap_cost=0.6) < 1.05 * 0.6


def test_the_trained_draft_layer_predicts_the_token_after_next(tiny_bundle):
    model = Model.load(tiny_bundle, "cpu", speculate=False)
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "What is violin?"}])
    tokens = prompt + list(model.generate(prompt, 24, temperature=0, ignore_stop=True))
    decoder, right = open_program(tiny_bundle, "cpu", speculate=True), []
    for position in range(len(tokens) - 2):
        decoder.drafter.follow(decoder.runner.read(decoder.sequence, [tokens[position]]), tokens[position + 1])
        right.append(decoder.drafter.guess()[0][0] == tokens[position + 2])
    assert np.mean(right[len(prompt) :]) > 0.4
