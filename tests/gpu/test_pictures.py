"""The vision tower, and the positions of pictures, on a real GPU provider."""

from runtime.engine.tower import Tower
from runtime.generation.sampling import Sampling
from tests.programs import model_on, open_program
from tests.sights import chats, divergence


def test_pictures_give_the_logits_of_the_cpu(seeing_bundle, best):
    greedy = Sampling(0)
    cpu, gpu = (model_on(seeing_bundle, name, 400, fast=True, widest=64) for name in ("cpu-plain", best))
    for messages in map(chats().get, ("two", "scaled down", "later")):
        assert divergence(gpu, messages, lambda prompt, reply: cpu.logits(prompt + reply), greedy) < 2e-3


def test_the_tower_passes_its_self_test(seeing_bundle, program):
    runner = open_program(seeing_bundle, program, 16).runner
    assert Tower(runner.device, runner.program).error() < 0.01
