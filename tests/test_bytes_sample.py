"""The byte-level sample, which is also the proof that a definition of one's own builds and runs."""

import runpy
import subprocess
import sys

import pytest

from export.build import build
from export.evaluate import evaluate
from runtime import Model
from tests.checkpoints import mean_kl
from tests.families import BYTES, own_logits, train_bytes
from tests.programs import logits_in_calls, open_program, random_tokens


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return train_bytes(tmp_path_factory.mktemp("bytes"), steps=60)


@pytest.fixture(scope="module")
def bundle(checkpoint, tmp_path_factory):
    """Through the command and Olive, as the sample's README says."""
    folder = tmp_path_factory.mktemp("bytes") / "awq"
    options = ["-o", folder, "--definition", BYTES / "model.py", "--calibration-tokens", "2048"]
    subprocess.run([sys.executable, "-m", "export.build", checkpoint, *options], cwd=BYTES.parents[1], check=True)
    return folder


@pytest.fixture(scope="module")
def float_bundle(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes") / "none"
    return build(checkpoint, folder, definition=BYTES / "model.py", quant="none", check=False).folder


def test_the_float_bundle_matches_the_models_own_forward_pass(checkpoint, float_bundle):
    tokens = random_tokens(300)
    found = logits_in_calls(open_program(float_bundle, "cpu"), tokens, [1, 3, 280, 1, 1, 13, 1])
    assert mean_kl(own_logits(checkpoint, tokens), found) < 1e-8


def test_four_bits_keep_what_it_has_learned(checkpoint, bundle):
    scores = evaluate(bundle, checkpoint, windows=2, long=0, definition=BYTES / "model.py").scores
    assert scores.kl < 0.01
    assert scores.perplexity < 256 / 8
    assert Model.load(bundle, "cpu").tokenizer.encode("né") == list("né".encode())


def test_after_200_000_bytes_it_needs_the_same_state_and_gives_the_same_reply(checkpoint, float_bundle):
    """Five levels see 32 bytes, so the end of the text alone must give the same."""
    model, text = Model.load(float_bundle, "cpu"), random_tokens(200_000)
    reply = list(model.generate(text, 20, temperature=0))
    assert reply == own_logits(checkpoint, text[-32:] + reply)[31:-1].argmax(1).tolist()
    sequence = model.decoder.sequence
    assert (sum(state.size for state in sequence.states().values()), sequence.caches()) == (31 * 32, {})


def test_the_stream_sample_reports_each_stretch(bundle, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["stream.py", str(bundle), "--provider=cpu", "--bytes=4000"])
    runpy.run_path(str(BYTES / "stream.py"))
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:6]]
    assert [row[0] for row in rows] == ["| 1,000", "| 2,000", "| 3,000", "| 4,000"]
