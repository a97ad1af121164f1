"""Every family at 4 bits on a real GPU provider, where no session falls back to the CPU."""

import pytest

from export.build import build
from export.graphs.experts import gathered
from runtime.engine import sequence
from runtime.engine.expected import TOLERANCE
from runtime.generation.sampling import Sampling
from tests import fine_rows
from tests.checkpoints import mean_kl
from tests.families import BYTES, FAMILIES, checkpoint_of, reuse_divergence, train_bytes
from tests.gpus import PROGRAMS
from tests.programs import logits_in_calls, model_on, open_program, random_tokens, self_test_error

CALLS = [5, 1, 1, 1, 200, 1, 60, 60, 3, 3, 2, 5, 1, 1]
"""Narrow and wide graphs, each after another and again with new inputs, while the caches grow."""
TOKENS = random_tokens(sum(CALLS))


def divergence_from_the_cpu(decoder, bundle):
    expected = logits_in_calls(open_program(bundle, "cpu-plain"), TOKENS, [len(TOKENS)])
    found = logits_in_calls(decoder, TOKENS, CALLS)
    by_token = sorted(map(mean_kl, expected, found, strict=True))
    print(f"KL by token: median {by_token[len(by_token) // 2]:.1e}, worst {by_token[-1]:.1e}")
    return max(mean_kl(expected, found), mean_kl(expected[-7:], found[-7:]))


@pytest.mark.parametrize("name", FAMILIES)
def test_it_matches_the_cpu_and_reuses_its_state(name, best, make_bundle, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 256)
    bundle = make_bundle(checkpoint_of(name, tmp_path_factory), "rtn")
    assert self_test_error(bundle, best, widths=[1, 16]) <= TOLERANCE  # as a load demands
    model = model_on(bundle, best, 400)

    divergence, reuse = divergence_from_the_cpu(model.decoder, bundle), reuse_divergence(model)
    print(f"{name}: mean KL {divergence:.1e} from the CPU, and {reuse:.1e} from a cold start")
    assert divergence < 2e-3
    assert reuse < 2e-4


@pytest.mark.usefixtures("own_programs_only")
@pytest.mark.parametrize("quant", ["rtn", "none"])
def test_experts_in_several_slabs_match_the_cpu(quant, provider, best, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(gathered, "EXPERT_SLAB", 14 * 128 * 64)
    program = best if quant == "rtn" else PROGRAMS[provider][1]
    checkpoint = checkpoint_of("qwen3.5-moe", tmp_path_factory)
    bundle = build(checkpoint, tmp_path / "bundle", quant=quant, draft=False, check=False).folder
    expected = logits_in_calls(open_program(bundle, "cpu-plain" if quant == "rtn" else "cpu"), TOKENS, CALLS)
    assert mean_kl(expected, logits_in_calls(open_program(bundle, program, 400), TOKENS, CALLS)) < 2e-3


@pytest.mark.usefixtures("own_programs_only")
def test_the_byte_level_sample_generates(tmp_path, best):
    checkpoint = train_bytes(tmp_path / "checkpoint", steps=40)
    options = {"definition": BYTES / "model.py", "calibration_tokens": 512, "olive": False, "check": False}
    bundle = build(checkpoint, tmp_path / "bundle", **options).folder
    decoder, prompt, greedy = open_program(bundle, best), random_tokens(600), Sampling(temperature=0)
    assert divergence_from_the_cpu(decoder, bundle) < 2e-3
    expected = open_program(bundle, "cpu-plain").generate(prompt, greedy, 12)
    assert list(decoder.generate(prompt, greedy, 12)) == list(expected)


@pytest.mark.usefixtures("own_programs_only")
def test_matrices_with_fine_rows_match_pytorch(random_checkpoint, best, tmp_path, monkeypatch):
    bundle, expected = fine_rows.build_with_fine_rows(random_checkpoint, tmp_path / "bundle", monkeypatch, quant="rtn")
    found = logits_in_calls(open_program(bundle.folder, best, 64, widest=16), fine_rows.TOKENS, fine_rows.CALLS)
    assert mean_kl(expected, found) < 2e-3
