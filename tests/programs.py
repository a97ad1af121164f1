"""Ways to run one named program of a bundle, whichever the runtime would have chosen."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest

from export.graphs.targets import TARGETS
from runtime import Model
from runtime.bundle import Bundle
from runtime.engine import selftest, sequence
from runtime.engine.choice import Engine
from runtime.engine.runner import Runner
from runtime.generation.decoder import Decoder
from runtime.generation.guesses import Guesses, Leaf
from runtime.generation.loop import prefill
from runtime.generation.prefixes import STATE_BUDGET
from runtime.generation.sampling import Sampler, Sampling
from runtime.providers.device import VERSION, Wishes
from runtime.providers.table import PROVIDERS
from runtime.text.prompt import Tokenizer
from tests.checkpoints import mean_kl

LIKELIEST = Sampling(min_p=1)
"""Picks what greedy decoding would, but is not `repeatable`, and so resumes from any state."""


def open_program(
    folder, name, context=1024, speculate=False, budget=STATE_BUDGET, provider=None, fast=False, widest=512
):
    """With all its widths, however slow the device. `provider` runs it on another one than it was made for.

    With `fast`, the device passes for one that is quick enough to leap.
    """
    bundle = Bundle.open(folder)
    program = bundle.manifest.programs[name]
    if program.onnxruntime > VERSION:
        pytest.skip(f"this version of ONNX Runtime lacks an operator of the program {name}")
    seconds = {width: (64 + width) * (1e-6 if fast else 1) for width in program.widths if width <= widest}
    runner = Runner(PROVIDERS[provider or program.provider](bundle, Wishes()), program, seconds)
    return Decoder(Engine(runner, runner.start(context), []), speculate, budget)


def build_only(monkeypatch, *providers):
    """Leaves out the other GPUs' programs."""
    targets = {name: target for name, target in TARGETS.items() if target.provider in (*providers, "cpu")}
    monkeypatch.setattr("export.graphs.programs.TARGETS", targets)


def model_on(folder, name, context, **options):
    """Without the trial of a load, which is slow on a software device."""
    bundle = Bundle.open(folder)
    return Model(bundle, Tokenizer.open(bundle), open_program(folder, name, context, **options))


def self_test_error(folder, name, widths=None, **options):
    decoder = open_program(folder, name, selftest.CONTEXT, **options)
    runner = decoder.runner
    runner.seconds = {width: runner.seconds[width] for width in widths or runner.widths}
    return selftest.error(runner, decoder.sequence)


def logits_in_calls(decoder, tokens, lengths):
    """The logits of `tokens` from an empty state, read in stretches of the given lengths."""
    decoder.prefixes.clear()
    decoder.prefixes.resume([])
    ends = np.cumsum(lengths).tolist()
    calls = prefill(decoder.runner, decoder.sequence, tokens[: ends[-1]], ends)
    return np.stack([scores.fetch().copy() for call in calls for scores in call.all_scores()])


def random_tokens(count, seed=0, below=256):
    return np.random.default_rng(seed).integers(0, below, count).tolist()


def check_leaps(bundle, program, monkeypatch, **options):
    """Leaps give the tokens of single steps, whether the device draws rightly or not, and leave a state to resume."""
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 32)
    stepping, leaping = (open_program(bundle, program, 128, fast=fast, **options) for fast in (False, True))
    prompt, plan, plans = random_tokens(20), Sampler.plan, []

    def counted(sampler):
        plans.append(sampler)
        return plan(sampler) | spoiled

    monkeypatch.setattr(Sampler, "plan", counted)
    for sampling in (Sampling(0), Sampling(0.8, 20, 0.9, 0.05, presence_penalty=1.5, seed=1)):
        expected = list(stepping.generate(prompt, sampling, 40))
        for spoiled in ({}, {"top_k": np.array([100]), "temperature": np.array([9])}):
            plans.clear()
            leaping.prefixes.clear()
            assert list(leaping.generate(prompt, sampling, 40)) == expected
            assert len(plans) > 8 if spoiled else 0 < len(plans) <= 5
    spoiled, stop = {}, next(token for token in expected[11:] if token not in expected[:11])
    reply, _ = (list(decoder.generate(prompt, sampling, 40, stop={stop})) for decoder in (leaping, stepping))
    follow_up = leaping.generate([*prompt, *reply, 7], LIKELIEST, 4)
    assert list(follow_up) == list(stepping.generate([*prompt, *reply, 7], Sampling(0), 4))
    assert (reply, follow_up.reused) == (expected[: expected.index(stop)], len(prompt) + len(reply))

    with closing(leaping.generate(prompt, Sampling(0), 40)) as left:  # within a leap, while the next one is queued
        said = list(islice(left, 5))
    follow_up = leaping.generate(other := [*prompt, *said[:4], 7, 8], LIKELIEST, 4)
    assert (list(follow_up), follow_up.reused) == (list(stepping.generate(other, Sampling(0), 4)), len(prompt) + 4)


def check_guesses(decoder, bundle, prompt, length):
    """Rejected guesses leave no trace. That is judged by the logits, as float16 lets a near tie fall either way."""
    decoder.speculator = Oracle(list(decoder.generate(prompt, Sampling(0), length)), seed=1)
    decoder.prefixes.clear()
    generation = decoder.generate(prompt, Sampling(0), length)
    reply, found = zip(*((token, generation.scores.fetch().copy()) for token in generation), strict=True)
    exact = logits_in_calls(open_program(bundle, "cpu-plain"), [*prompt, *reply], [len(prompt) + length - 1])[-length:]
    assert mean_kl(exact, found) < 2e-3
    assert np.quantile(list(map(mean_kl, exact, found, strict=True)), 0.8) < 2e-4  # a wrong state harms all after it
    assert generation.guessed > 5


class Oracle:
    """A speculator that knows the reply, and spoils its guesses at random, so every length of rollback happens."""

    def __init__(self, reply, seed=0):
        self.reply, self.random = reply, np.random.default_rng(seed)

    drafting = False

    def start(self, prompt, leaps, leaning):
        self.rescues = 0

    def propose(self, call, reply, unread, limit):
        self.rescues += unread > 1
        right = self.reply[len(reply) :][: min(limit, self.random.integers(8))]
        chain = [token if self.random.random() < 0.8 else 7 for token in right]
        leaves = [Leaf(at, token) for at, token in enumerate(right) if call.runner.takes_leaves and token != chain[at]]
        return Guesses(chain, leaves[: limit - len(chain)])

    def would_guess(self, new):
        return False

    def observe(self, right):
        pass
