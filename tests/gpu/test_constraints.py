"""Constrained replies on a GPU, which sends only its best candidates unless it is asked for the rest."""

import json

import jsonschema
import pytest

from runtime.generation.sampling import Sampler
from tests.constraints import HI, check_form, model_with
from tests.programs import open_program
from tests.schemas import SCHEMAS, formatted, pattern


@pytest.fixture(scope="module")
def model(random_bundle, best):
    decoder = open_program(random_bundle, best, 128, fast=True, widest=16)
    if not decoder.runner.leaps:
        del decoder.runner.seconds[1]  # On a software device, each width takes DirectML long to compile.
    return model_with(random_bundle, decoder)


def test_a_form_gets_the_tokens_and_log_probabilities_of_the_cpu(random_bundle, model):
    check_form(random_bundle, model, 0.25)


@pytest.mark.parametrize("topic", ["a small matrix", "the mood of a review", "an order of eggs"])
def test_sampled_replies_are_valid(model, topic):
    reply = model.chat(HI, response_format=formatted(SCHEMAS[topic]), top_k=20, seed=0)
    jsonschema.validate(json.loads(reply.read().content), SCHEMAS[topic])


@pytest.mark.parametrize(("letters", "sampling"), [(" -~", {"temperature": 0}), ("0-9", {"top_k": 20, "seed": 0})])
def test_the_device_draws_under_the_constraint(model, monkeypatch, letters, sampling):
    if not model.decoder.runner.leaps:
        pytest.skip("this program draws no tokens")
    plans, plan, schema = [], Sampler.plan, pattern(f"^[{letters}]{{48}}$")
    monkeypatch.setattr(Sampler, "plan", lambda sampler: plans.append(0) or plan(sampler))
    reply = model.chat(HI, response_format=formatted(schema), **sampling)
    jsonschema.validate(json.loads(reply.read().content), schema)
    assert 0 < len(plans) <= 8
