"""The speculator's decisions, against a made-up clock, and the draft layer on trained weights."""

from types import SimpleNamespace

import numpy as np
import pytest

from runtime import Model
from runtime.generation.speculation import Speculator
from tests.programs import open_program, random_tokens


def simulate(text, prompt, row_cost, draft_accuracy=None):
    """The time of writing the rest of `text`, in plain steps a token. A guess of the draft layer costs 0.2."""
    random = np.random.default_rng(0)
    engine = SimpleNamespace(can_draft=draft_accuracy is not None, width_for=int, bindings=0)
    engine.follow = lambda tokens: ahead.clear()
    engine.follow_guess = lambda token: None
    speculator, at, new, total, ahead = Speculator(engine), prompt + 1, [text[prompt]], 0.0, []

    def guess():
        ahead.append(text[min(at + len(ahead), len(text) - 1)] + (random.random() > draft_accuracy))
        return ahead[-1], 0.6

    engine.guess = guess
    speculator.start(text[:prompt])
    while at < len(text):
        ahead.clear()
        guesses = speculator.propose(new, new, len(text) - at - 1)
        accepted = next((i for i, token in enumerate(guesses) if token != text[at + i]), len(guesses))
        costs = 0.2 * len(ahead), 1 + row_cost * len(guesses)
        speculator.observe(accepted, *costs)
        new, at, total = text[at : at + accepted + 1], at + accepted + 1, total + sum(costs)
    return total / (len(text) - prompt)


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


def test_the_trained_draft_layer_predicts_the_token_after_next(tiny_bundle):
    model = Model.load(tiny_bundle, "cpu", speculate=False)
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": "What is violin?"}])
    tokens = prompt + list(model.generate(prompt, 24, temperature=0, ignore_stop=True))
    engine, right = open_program(tiny_bundle, "cpu").engine, []
    for position in range(len(tokens) - 2):
        engine.read(tokens[position : position + 1], position)
        engine.follow(tokens[position + 1 : position + 2])
        right.append(engine.guess()[0] == tokens[position + 2])
    assert np.mean(right[len(prompt) :]) > 0.4
