"""The vision tower, and the positions of pictures, on a real GPU provider."""

from dataclasses import replace

import numpy as np

from runtime.bundle.vision import View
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


def test_a_large_gpu_reads_a_picture_in_wider_calls(seeing_bundle, best, monkeypatch):
    runner, cpu = (open_program(seeing_bundle, name, 16).runner for name in (best, "cpu-plain"))
    runner.device.adapter = replace(runner.device.adapter, dedicated_bytes=12 << 30)
    vision = runner.device.bundle.manifest.vision
    side = vision.patch * vision.merge
    view = View(b"", 20, 15, np.random.default_rng(0).integers(0, 256, (20 * side, 15 * side, 3), np.uint8).copy)
    wanted, run, roles = Tower(cpu.device, cpu.program).encode(view), Tower._run, []
    monkeypatch.setattr(Tower, "_run", lambda tower, role, *rest: (roles.append(role), run(tower, role, *rest)))
    found = Tower(runner.device, runner.program).encode(view)
    assert roles.count("patch") == 2
    assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)
