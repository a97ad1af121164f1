import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import DeltaportError
from runtime.engine.scores import Scores
from runtime.generation.sampling import Sampler, Sampling

VOCABULARY = 3000


def scores_of(logits, candidates=0):
    padded, best = np.append(logits, np.float32(99)), np.argsort(-logits)[:candidates]
    packed = np.concatenate([logits[best], best]).astype(np.float32) if candidates else None
    return Scores(lambda: padded, len(logits), packed)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.3, 1.0, 1.7]),
        top_k=st.sampled_from([0, 1, 20, 50, 200]),
        top_p=st.sampled_from([1.0, 0.95, 0.3]),
        min_p=st.sampled_from([0.0, 0.1]),
        presence_penalty=st.sampled_from([0.0, 1.5, -1.0]),
    ),
    candidates=st.sampled_from([0, 32, 128]),
    seen=st.sampled_from([0, 10, 120]),
    seed=st.integers(0, 99),
)
def test_the_distribution_is_that_of_transformers(sampling, candidates, seen, seed):
    random = np.random.default_rng(seed)
    logits = (2 * random.standard_normal(VOCABULARY)).astype(np.float32)
    present = random.permutation(np.argsort(-logits)[:150])[:seen]
    expected = torch.tensor(logits[None]).double()
    expected[0, present] -= sampling.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or VOCABULARY),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        expected = warper(None, expected)
    ids, weights = Sampler(sampling, VOCABULARY, present).distribution(scores_of(logits, candidates))
    found = np.bincount(ids, weights / weights.sum(), VOCABULARY)
    np.testing.assert_allclose(found, expected.softmax(-1)[0], atol=1e-5)


@pytest.mark.parametrize("candidates", [0, 128])
@pytest.mark.parametrize(("penalty", "bias"), [(0.8, {}), (-0.8, {}), (0, {0: -100, 3: -1}), (0.5, {2999: 100})])
def test_frequency_and_bias_follow_openais_formula(candidates, penalty, bias):
    logits, said = np.linspace(0, -99, VOCABULARY, dtype=np.float32), [0, 1, 1, 1, 4, 200, 200]
    sampling = Sampling(top_k=5, frequency_penalty=penalty, presence_penalty=0.25, logit_bias=bias)
    sampler = Sampler(sampling, VOCABULARY, said)
    said.append(sampler.pick(scores_of(logits, candidates)))
    counts = np.bincount(said, minlength=VOCABULARY)
    expected = torch.tensor(logits - counts * penalty - (counts > 0) * 0.25)[None]
    expected[0, list(bias)] += torch.tensor(list(bias.values()))
    ids, weights = sampler.distribution(scores_of(logits, candidates))
    found = np.bincount(ids, weights / weights.sum(), VOCABULARY)
    np.testing.assert_allclose(found, transformers.TopKLogitsWarper(5)(None, expected).softmax(-1)[0], atol=1e-5)


def test_a_top_k_of_minus_one_keeps_every_token():
    ids, _ = Sampler(Sampling(top_k=-1), VOCABULARY).distribution(scores_of(np.zeros(VOCABULARY, np.float32), 128))
    assert len(ids) == VOCABULARY


def test_a_bias_outside_the_vocabulary_is_refused():
    with pytest.raises(DeltaportError, match="3000"):
        Sampler(Sampling(logit_bias={VOCABULARY: 1}), VOCABULARY)


def test_draws_follow_the_distribution():
    chances, sampler = np.array([0.5, 0.3, 0.15, 0.05]), Sampler(Sampling(seed=0), 4)
    draws = [sampler.pick(scores_of(np.log(chances).astype(np.float32))) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(draws) / 4000, chances, atol=0.025)


def test_candidates_spare_the_full_row():
    logits = np.linspace(0, -300, VOCABULARY, dtype=np.float32)
    scores = Scores(lambda: pytest.fail("read the whole row"), VOCABULARY, scores_of(logits, 128).packed_best)
    sampler = Sampler(Sampling(0, presence_penalty=1.55), VOCABULARY)
    assert [sampler.pick(scores) for _ in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(top_k=20), Sampling()])
def test_nan_logits_are_an_error(sampling):
    with pytest.raises(DeltaportError, match="NaN"):
        Sampler(sampling, VOCABULARY).pick(scores_of(np.full(VOCABULARY, np.nan, np.float32)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", np.nan),
        ("top_k", 1.5),
        ("top_p", 2),
        ("min_p", -1),
        ("presence_penalty", 9),
        ("frequency_penalty", -9),
        ("top_k", -2),
        ("logit_bias", {"1": 1}),
        ("logit_bias", {1: np.nan}),
    ],
)
def test_values_out_of_range_are_refused(name, value):
    with pytest.raises(DeltaportError, match=name):
        Sampling(**{name: value})
