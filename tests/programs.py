"""Ways to run one named program of a bundle, whichever the runtime would have chosen."""

import numpy as np
import pytest

from runtime.bundle import Bundle
from runtime.decoder import Decoder
from runtime.devices import Cpu
from runtime.engine import Engine
from runtime.memory import STATE_BUDGET
from runtime.providers import directml, programs_for


def open_program(folder, name, context=1024, speculate=False, budget=STATE_BUDGET):
    bundle = Bundle.open(folder)
    device = directml(bundle, None) if name.startswith("dml") else Cpu(bundle, None)
    if name not in programs_for(device):
        pytest.skip(f"this version of ONNX Runtime lacks an operator of the program {name}")
    return Decoder(Engine(device, bundle.manifest.programs[name], context), [], speculate, budget)


def logits_in_calls(decoder, tokens, lengths):
    """The logits of `tokens` from an empty state, read in stretches of the given lengths."""
    engine, rows = decoder.engine, []
    decoder.memory.clear()
    engine.reset()
    for end in np.cumsum(lengths):
        while len(rows) < end:
            engine.read(tokens[len(rows) :][: engine.span(end - len(rows))], len(rows))
            rows += [scores.fetch().copy() for scores in engine.all_scores()]
    return np.stack(rows)


def random_tokens(count, seed=0, below=256):
    return np.random.default_rng(seed).integers(0, below, count).tolist()


class Oracle:
    """A speculator that knows the reply, and spoils its guesses at random, so every length of rollback happens."""

    def __init__(self, reply, seed=0):
        self.reply, self.random = reply, np.random.default_rng(seed)

    def start(self, prompt):
        self.given = 0

    def propose(self, unseen, new, limit):
        self.given += len(new)
        guesses = self.reply[self.given :][: max(0, min(limit, self.random.integers(8)))]
        return [token if self.random.random() < 0.8 else 7 for token in guesses]

    def observe(self, accepted, guess_seconds, call_seconds):
        pass
