import numpy as np
import pytest
import torch

from runtime import DeltaportError
from runtime.engine import sequence
from runtime.generation.sampling import Sampling
from tests.checkpoints import llama, reference, save_random
from tests.footprints import in_new_process, sizes_after_conversations
from tests.programs import LIKELIEST, Oracle, open_program, random_tokens

GREEDY = Sampling(temperature=0)


@pytest.fixture(scope="module")
def hybrid(make_bundle, random_checkpoint):
    return make_bundle(random_checkpoint, "none")


@pytest.fixture(scope="module", params=["hybrid", "attention only"])
def bundle(request, hybrid, make_bundle, tmp_path_factory):
    if request.param == "hybrid":
        return hybrid
    return make_bundle(save_random(llama(), tmp_path_factory.mktemp("llama")), "none")


def cold(decoder, prompt, sampling, length):
    decoder.prefixes.clear()
    return list(decoder.generate(prompt, sampling, length))


def test_greedy_tokens_are_those_of_transformers_while_the_caches_grow(hybrid, random_checkpoint, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 8)
    decoder, prompt = open_program(hybrid, "cpu", context=100), random_tokens(11)
    generation = decoder.generate(prompt, GREEDY, None)
    reply = list(generation)
    assert reply == reference(random_checkpoint)(prompt + reply)[10:-1, :259].argmax(1).tolist()
    assert (len(reply), generation.finish, decoder.sequence.capacity) == (89, "context", 100)
    assert cold(decoder, prompt, GREEDY, 3) == reply[:3]
    assert decoder.sequence.capacity == 16


@pytest.mark.parametrize("program", ["cpu-fused", "cpu"])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.9, top_k=30, presence_penalty=1.0, seed=5)])
def test_guesses_change_no_token(bundle, program, sampling):
    """The same seed gives the same reply, so speculation keeps the distribution too."""
    decoder, prompt = open_program(bundle, program), random_tokens(20)
    expected = cold(decoder, prompt, sampling, 120)
    decoder.speculator = Oracle(expected)
    generation = decoder.generate(prompt, sampling, 120)
    assert list(generation) == expected
    assert generation.guessed > generation.verifications > 10


@pytest.mark.parametrize("budget", [0, 60_000, 2**30])
def test_resuming_equals_a_cold_start(bundle, budget, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 16)
    warm, fresh = open_program(bundle, "cpu", budget=budget), open_program(bundle, "cpu")
    random, known, reused = np.random.default_rng(0), [[]], 0
    for turn in range(60):
        base = known[random.integers(len(known))]
        prompt = base[: len(base) - random.choice([0, 0, 3, 20])] + random_tokens(random.integers(1, 12), turn)
        expected = cold(fresh, prompt, GREEDY, 10)
        warm.speculator = Oracle(expected, turn)
        generation = warm.generate(prompt, LIKELIEST, 10, marks={len(prompt) - 1, len(prompt) // 2})
        reply = [next(generation) for _ in range(random.integers(1, 11))]
        assert reply == expected[: len(reply)]
        known.append(prompt + reply)
        reused += generation.reused
    assert reused > (500 if budget == 2**30 else 0)


@pytest.mark.parametrize("method", ["allocate", "write", "read"])
def test_an_interrupt_at_any_point_leaves_the_model_right(hybrid, method, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 8)
    decoder, prompt = open_program(hybrid, "cpu"), random_tokens(14)
    expected, original = cold(decoder, prompt, GREEDY, 6), getattr(decoder.runner.device, method)
    for calls in range(30):
        list(decoder.generate(prompt[:5], GREEDY, 1, marks={4}))
        left = iter(range(calls))

        def interrupted(*arguments, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(decoder.runner.device, method, interrupted)
            try:  # noqa: SIM105
                list(decoder.generate(prompt, GREEDY, 6, marks={9}))
            except KeyboardInterrupt:
                pass
        assert list(decoder.generate(prompt, GREEDY, 6)) == expected


def test_an_exported_state_resumes_elsewhere(bundle, random_bundle):
    first, second, prompt = open_program(bundle, "cpu"), open_program(bundle, "cpu"), random_tokens(40)
    expected = list(first.generate(prompt, LIKELIEST, 5, marks={30}))
    arrays = first.export_state(prompt[:30])
    assert not open_program(random_bundle, "cpu").import_state(arrays)
    assert not second.import_state(arrays | {"tokens": arrays["tokens"][:-1]})
    assert second.import_state(arrays)
    generation = second.generate(prompt, LIKELIEST, 5)
    assert (list(generation), generation.reused) == (expected, 30)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "empty"),
        ([288], "outside the range"),
        ([-1], "outside the range"),
        ([1.5], "integers"),
        ([1] * 64, "raise --context .* maximum of 65,536"),
    ],
)
def test_bad_prompts_are_refused_at_once(hybrid, tokens, message):
    with pytest.raises(DeltaportError, match=message):
        open_program(hybrid, "cpu", context=64).generate(tokens, GREEDY, 1)


def test_memory_stays_flat_over_100_conversations_and_10_000_tokens(random_bundle):
    sizes = in_new_process(sizes_after_conversations, random_bundle, 130)
    assert sizes[-1] - sizes[29] < 8 * 2**20


def test_a_reply_that_is_closed_between_verified_guesses_is_resumed_where_it_ended(hybrid):
    decoder, prompt = open_program(hybrid, "cpu", budget=0), random_tokens(10)
    expected = cold(decoder, prompt, GREEDY, 30)
    for length in range(2, 20):
        decoder.speculator = Oracle(expected, seed=3)
        generation = decoder.generate(prompt, GREEDY, 30)
        said = [next(generation) for _ in range(length)]
        decoder.speculator = None
        follow_up = decoder.generate([*prompt, *said], LIKELIEST, 3)
        assert (list(follow_up), follow_up.reused) == (expected[length:][:3], len(prompt) + length - 1)


def test_processors_steer_a_reply_and_scores_give_the_log_probabilities_of_transformers(hybrid, random_checkpoint):
    class OnlyEven:
        only_lowers, accept = True, staticmethod(lambda token: None)

        def __call__(self, ids, logits):
            return np.where(np.arange(259)[ids] % 2, -np.inf, logits)

    prompt = random_tokens(10)
    generation = open_program(hybrid, "cpu").generate(prompt, GREEDY, 8, processors=[OnlyEven()])
    reply, logprobs = zip(*((token, generation.scores.logprob(token)) for token in generation), strict=True)
    expected = torch.from_numpy(reference(random_checkpoint)([*prompt, *reply])[9:-1, :259]).log_softmax(1)
    assert list(reply) == (2 * expected[:, ::2].argmax(1)).tolist()
    np.testing.assert_allclose(logprobs, expected[range(8), list(reply)], atol=1e-4)
