"""Checks that what a model did earlier has no effect on a later request, for any program on any provider."""

from dataclasses import replace
from itertools import islice

import numpy as np

from runtime.engine.pace import Costs
from runtime.generation.sampling import Sampling
from runtime.generation.speculation import Speculator
from tests.checkpoints import edit_tensors, llama, mean_kl, read_tensors, save_random
from tests.programs import open_program, random_tokens

END_OF_TURN, OVERFLOWS = 258, 77
GREEDY = Sampling(temperature=0)
CHEAP_GUESSES = Costs(calls={1: 1, 16: 1.2}, guess=0.01)


class FewTokens:
    """Keeps a reply to the tokens of the prompts, so that lookup finds guesses."""

    only_lowers, accept = True, staticmethod(lambda token: None)

    def __call__(self, ids, logits):
        return logits - 100 * (np.arange(259)[ids] >= 4)


def eager(bundle, program, context, **options):
    """A decoder that guesses whenever it can."""
    decoder = open_program(bundle, program, context, speculate=True, **options)
    if decoder.speculator:
        decoder.speculator = Speculator(decoder.runner, decoder.drafter, CHEAP_GUESSES)
    return decoder


def turns(prompt):
    return [at + 1 for at, token in enumerate(prompt) if token == END_OF_TURN]


def logits_of(generation, most=None):
    """The tokens of a reply, and every bit of the logits that they were drawn from."""
    return [(token, generation.scores.fetch().tobytes()) for token in islice(generation, most)]


def check_repeatable(warm, fresh, requests, longest):
    """`warm` serves chats that branch, are cut short, or are sampled. Its other replies equal those of a cold start."""
    random, chats, reused, guessed = np.random.default_rng(0), [[]], 0, 0
    for turn in range(requests):
        base = chats[random.integers(max(0, len(chats) - 3), len(chats))]
        base = base if len(base) < warm.context - longest - 20 else []
        prompt = [*base, *random_tokens(random.integers(1, longest), turn, below=4), END_OF_TURN, 1, 2]
        sampling = [GREEDY, Sampling(0.9, top_k=30, presence_penalty=0.5, seed=turn), Sampling(0.9)][turn % 3]
        request = prompt, sampling, 10, (), {len(prompt) - 1}, None, (), [FewTokens()] * (turn % 3 == 1), turns(prompt)
        reply = logits_of(generation := warm.generate(*request), random.integers(3, 14))
        reused, guessed = reused + generation.reused * sampling.repeatable, guessed + generation.verifications
        if sampling.repeatable:
            fresh.prefixes.clear()
            assert reply == logits_of(fresh.generate(*request), len(reply)), turn
            assert warm.sequence.capacity == fresh.sequence.capacity or not warm.runner.program.attends_whole_caches
        chats.append([*prompt, *(token for token, _ in reply), *[END_OF_TURN] * (turn % 2)])
    assert reused > 0, "nothing was reused"
    assert guessed > 0 or not warm.speculator, "nothing was guessed"


def save_overflowing(folder):
    """A Llama in which one token alone uses a channel, and takes an MLP's activation there past 1e5."""
    tensors, layer = read_tensors(save_random(llama(), folder)), "model.layers.0"
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][OVERFLOWS, 0] = 10
    tensors[f"{layer}.self_attn.o_proj.weight"][0] = 0
    for name in ("gate", "up"):
        tensors[f"{layer}.mlp.{name}_proj.weight"][0, 0] = 100
    edit_tensors(folder, tensors)
    return folder


def check_overflow(bundle, program, **options):
    """In a prompt, in a reply and in `logits`, the token gives the CPU's result. Later requests are as before."""
    decoder, cpu = open_program(bundle, program, 64, **options), open_program(bundle, "cpu-plain", 64)
    harmless, harmful = random_tokens(20, below=70), [*random_tokens(24, below=70), OVERFLOWS, 5, 6]
    before = logits_of(decoder.generate(harmless, GREEDY, 3))

    class Forces:
        """The token, as the second of a reply."""

        only_lowers, said = False, 0

        def __call__(self, ids, logits):
            return logits + 1e3 * (self.said == 1) * (np.arange(259)[ids] == OVERFLOWS)

        def accept(self, token):
            self.said += 1

    sampling = replace(GREEDY, temperature=0.1, seed=1)
    for prompt, processors in ((harmful, []), (harmless, [Forces])):
        found, expected = (
            list(each.generate(prompt, sampling, 5, processors=[make() for make in processors]))
            for each in (decoder, cpu)
        )
        assert found == expected
        assert logits_of(decoder.generate(harmless, GREEDY, 3)) == before
    assert mean_kl(*(np.concatenate(list(each.stream_logits(harmful))) for each in (cpu, decoder))) < 1e-4
    assert len(decoder.notes) == 1
