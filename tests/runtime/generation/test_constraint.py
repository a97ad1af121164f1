"""Constraints and log-probabilities within the decoding loop."""

import json
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
import transformers

from export.tokenizer import byte_tokenizer
from runtime import Model
from runtime.engine.graphs import Inputs
from runtime.engine.runner import Runner
from runtime.engine.scores import NotFinite, Scores
from runtime.generation.sampling import Sampler, Sampling
from runtime.guide import Guide
from runtime.text.vocabulary import Vocabulary
from tests.constraints import FORM, HI, check_form, model_with
from tests.histories import eager
from tests.programs import open_program
from tests.runtime.scripted import WEATHER, user
from tests.schemas import SCHEMAS, array, formatted, pattern

BACKEND = byte_tokenizer()
GUIDE = Guide(Vocabulary(BACKEND), 257, [256])


def scores_of(logits, fetch=None):
    best = np.argsort(-logits)[:128]
    return Scores(fetch or logits.copy, len(logits), np.concatenate([logits[best], best]).astype(np.float32))


@pytest.fixture
def widths(monkeypatch):
    """Of each call of the model."""
    seen, forward = [], Runner.forward

    def counted(runner, sequence, inputs):
        seen.append(len(inputs))
        return forward(runner, sequence, inputs)

    monkeypatch.setattr(Runner, "forward", counted)
    return seen


@pytest.mark.parametrize("top_k", [0, 1, 5, 20, 200])
@pytest.mark.parametrize("among_candidates", [0, 3, 10])
def test_the_distribution_is_that_of_transformers_however_few_candidates_are_allowed(top_k, among_candidates):
    digits, logits = BACKEND.encode("0123456789").ids, np.random.default_rng(0).standard_normal(257).astype(np.float32)
    logits[digits] += np.where(np.arange(10) < among_candidates, 4, -9)
    only_digits = transformers.PrefixConstrainedLogitsProcessor(lambda *_: digits, 1)
    expected = only_digits(torch.zeros(1, 1), torch.tensor(logits[None]))
    expected = transformers.TopKLogitsWarper(top_k or 257)(None, expected).softmax(-1)[0]
    sampler = Sampler(Sampling(top_k=top_k), 257, (), [GUIDE.compile("start: /[0-9]/").after("")])
    ids, weights = sampler.distribution(scores_of(logits))
    np.testing.assert_allclose(np.bincount(ids, weights / weights.sum(), 257), expected, atol=1e-6)


def test_candidates_that_suffice_spare_the_full_row():
    scores = scores_of(-np.arange(257, dtype=np.float32), lambda: pytest.fail("read the whole row"))
    sampler = Sampler(Sampling(top_k=20), 257, (), [GUIDE.compile('start: "é" /[ -~]{5}/').after("")])
    assert BACKEND.decode([sampler.pick(scores) for _ in range(7)]).startswith("é")


@pytest.mark.parametrize(("program", "speculate"), [("cpu", True), ("cpu", False), ("cpu-plain", False)])
def test_forced_tokens_are_read_in_one_call(random_bundle, widths, program, speculate):
    model = model_with(random_bundle, open_program(random_bundle, program, speculate=speculate))
    (reply := model.chat(HI, response_format=formatted(FORM), temperature=0)).read()
    assert (reply.finish, widths[-3:]) == ("stop", [len('7", "second_choice": "'), 1, len('z"}')])
    check_form(random_bundle, model, 0.02, program)


def test_forced_tokens_that_take_several_calls_need_no_logits(random_bundle, widths, monkeypatch):
    model = model_with(random_bundle, open_program(random_bundle, "webgpu", provider="cpu", widest=3))
    heads, head = [], Runner.head
    monkeypatch.setattr(Runner, "head", lambda *arguments: heads.append(0) or head(*arguments))
    reply = model.complete("a", response_format=formatted(pattern("^[ab]{1}0123456789[ab]$")), temperature=0)
    assert json.loads(reply.read().content)[1:-1] == "0123456789"
    assert (len(heads), widths.count(3)) == (4, 3)  # after the prompt, for each letter, and for the end


def test_a_limit_within_forced_tokens_is_kept(random_bundle):
    model = model_with(random_bundle, open_program(random_bundle, "cpu", 256))
    (reply := model.chat(HI, 9, response_format=formatted(FORM), seed=0)).read()
    assert (len(reply.tokens), reply.finish) == (9, "length")
    assert len(model.decoder.sequence) < reply.prompt_tokens + 9


def test_guesses_are_still_made_and_change_nothing(random_bundle, widths):
    options = {"response_format": formatted(array(pattern("^[ab]{12}$"), 4, 4)), "temperature": 0}
    expected = model_with(random_bundle, open_program(random_bundle, "cpu")).chat(HI, **options).read()
    calls = len(widths)
    assert model_with(random_bundle, eager(random_bundle, "cpu", 256)).chat(HI, **options).read() == expected
    assert len(widths) - calls < 0.8 * calls


def test_a_seeded_reply_does_not_depend_on_earlier_ones_nor_on_asking_for_log_probabilities(random_bundle):
    model = model_with(random_bundle, eager(random_bundle, "cpu", 256))

    def tokens(topic, **options):
        (reply := model.chat(HI, 60, response_format=formatted(SCHEMAS[topic]), seed=3, **options)).read()
        return reply.tokens

    first = tokens("a trip")
    assert tokens("a pet") != first == tokens("a trip") == tokens("a trip", logprobs=True)


@pytest.mark.parametrize("failing", range(1, 6))
def test_a_reply_goes_on_in_float32_from_any_call(random_bundle, monkeypatch, failing):
    model, calls, head = model_with(random_bundle, eager(random_bundle, "cpu", 256)), [], Runner.head
    expected = model.chat(HI, response_format=formatted(FORM), seed=0).read()
    model.decoder._float32 = open_program(random_bundle, "cpu-plain", 256)

    def overflowing(runner, width, routes, *more):
        if runner is model.decoder.runner and routes.get("hidden", "last") == "last":
            calls.append(width)
            if len(calls) == failing:
                raise NotFinite
        return head(runner, width, routes, *more)

    monkeypatch.setattr(Runner, "head", overflowing)
    assert model.chat(HI, response_format=formatted(FORM), seed=0).read() == expected
    assert len(calls) == failing


@pytest.mark.parametrize("schema", [None, FORM])
def test_log_probabilities_are_those_of_transformers(make_bundle, random_checkpoint, schema):
    model = Model.load(make_bundle(random_checkpoint, "none"), "cpu", 256)
    sampling = {"temperature": 0.7, "top_k": 20, "presence_penalty": 1, "logit_bias": {65: 4, 256: -100, 258: -100}}
    options = {"response_format": schema and formatted(schema), "logprobs": True, "top_logprobs": 5, "seed": 0}
    (reply := model.complete([1, 2, 3], 50, **options, **sampling)).read()
    reference = transformers.AutoModelForCausalLM.from_pretrained(random_checkpoint)
    rows = reference(torch.tensor([[1, 2, 3, *reply.tokens]])).logits[0, 2:-1, :259].log_softmax(-1).detach()
    found = [[each.logprob, *(top.logprob for top in each.top)] for each in reply.logprobs]
    expected = torch.column_stack([rows[range(len(rows)), reply.tokens], rows.topk(5).values])
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_the_trained_model_reasons_and_then_calls_as_it_must(tiny_bundle):
    model, strict = Model.load(tiny_bundle, "cpu"), WEATHER | {"function": WEATHER["function"] | {"strict": True}}

    def called(question, **options):
        message = model.chat([user(question)], 99, tools=[strict], temperature=0, **options).read()
        return [call.function.arguments for call in message.tool_calls or ()]

    assert called("What is the weather in Paris?") == [{"city": "Paris"}]
    assert called("What is the weather in Paris?", tool_choice="none") == []
    assert called("What is the weather in Paris?", tool_choice="required", think=True, reasoning_budget=3)


def test_smollm_keeps_to_each_schema(make_bundle, smollm_checkpoint):
    model, ended = Model.load(make_bundle(smollm_checkpoint, "rtn"), "cpu"), 0
    for seed, (topic, schema) in enumerate(list(SCHEMAS.items())[::4]):
        reply = model.chat([user(f"Describe {topic} in JSON.")], 60, response_format=formatted(schema), seed=seed)
        if reply.read() and reply.finish == "stop":
            jsonschema.validate(json.loads(reply.text), schema)
            ended += 1
    assert ended > 2


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 20, "presence_penalty": 1, "seed": 0}], ids=str)
@pytest.mark.parametrize("letters", ["0-1", "0-9", " -~"])
def test_a_device_that_draws_gives_the_hosts_reply_with_few_uploads(random_bundle, monkeypatch, letters, sampling):
    """Random weights keep offering tokens that no such string can hold."""
    alone, drawing = (
        model_with(random_bundle, open_program(random_bundle, "webgpu", 512, provider="cpu", fast=fast))
        for fast in (False, True)
    )
    plans, plan, form = [], Sampler.plan, formatted(pattern(f"^[{letters}]{{100}}$"))
    monkeypatch.setattr(Sampler, "plan", lambda sampler: plans.append(0) or plan(sampler))
    expected, found = (model.chat(HI, response_format=form, **sampling) for model in (alone, drawing))
    assert (found.read().content, found.finish, 0 < len(plans) <= 16) == (expected.read().content, "stop", True)


@pytest.mark.parametrize("topic", SCHEMAS)
def test_the_devices_masks_and_looking_ahead_change_no_greedy_reply(random_bundle, topic):
    alone, leaping = (
        model_with(random_bundle, open_program(random_bundle, "webgpu", 256, provider="cpu", fast=fast, widest=3))
        for fast in (False, True)
    )
    options = {"response_format": formatted(SCHEMAS[topic]), "temperature": 0, "presence_penalty": 1}
    expected, found = (model.chat(HI, 100, **options).read() for model in (alone, leaping))
    assert found == expected


def test_a_token_that_has_become_possible_since_the_devices_mask_is_found():
    constraint = GUIDE.compile("start: /[0-9a]/").after("")
    logits, [letter] = np.random.default_rng(0).standard_normal(257).astype(np.float32), BACKEND.encode("a").ids
    logits[letter], earlier = 9, constraint.mask().copy()
    earlier[letter] = False
    sieved = scores_of(np.where(earlier[:257], logits, -np.inf), logits.copy)
    assert Sampler(Sampling(0), 257, (), [constraint]).pick(replace(sieved, allowed=earlier)) == letter


def test_an_overflow_shows_in_a_row_that_is_read_without_its_candidates(random_bundle):
    decoder = open_program(random_bundle, "webgpu", 64, provider="cpu")
    embeddings = np.ones((3, 64), np.float32) * [[1], [1], [np.nan]]
    call = decoder.runner.forward(decoder.sequence, Inputs([5, 6, 7], 0, embeddings))
    with pytest.raises(NotFinite):
        call.all_scores(candidates=False)[0].logits()
