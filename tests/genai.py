"""Chats from a folder in the genai format, through the real onnxruntime-genai."""

import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from runtime.providers.device import VERSION
from tests.checkpoints import mean_kl
from tests.programs import logits_in_calls, open_program

CLIENT = Path(__file__).with_name("genai_client.py")
TRAINED = {
    "tiny_checkpoint": {"My code is 48213.": "I will remember that.", "What is my code?": "Your code is 48213"},
    "smollm_checkpoint": {"What is the capital of France?": "Paris", "What is the capital of Italy?": "Rome"},
}
"""For each fixture, two turns and a part of each reply."""


@dataclass(frozen=True)
class Chat:
    device: str
    prompt: list[int]
    """Of the first turn."""
    tokens: list[int]
    replies: list[str]
    positions: list[int]
    logits: list[list[float]]
    """From which each token of the replies was picked, at `positions`."""

    def rows(self, logits):
        """Those of a reference's logits for `tokens` that stand for ours."""
        return np.asarray(logits)[self.positions, : len(self.logits[0])]


def need_genai():
    if not find_spec("onnxruntime_genai"):
        pytest.skip("needs onnxruntime-genai, from the extra `clients`")
    if VERSION < (1, 31):
        pytest.skip("onnxruntime-genai needs a newer ONNX Runtime")


def chat(folder, questions=("One?", "Two?"), **options):
    need_genai()
    with TemporaryDirectory() as scratch:
        report = Path(scratch, "report.npz")
        subprocess.run([sys.executable, CLIENT, folder, report, json.dumps(options), *questions], check=True)
        with np.load(report) as fields:
            return Chat(**{name: array.tolist() for name, array in fields.items()})


def check_trained(fixture, request, **options):
    """The reference is the bundle with float activations. Its 8-bit ones would add rounding errors of their own."""
    need_genai()
    checkpoint, make_bundle = map(request.getfixturevalue, (fixture, "make_bundle"))
    said = chat(make_bundle(checkpoint, "rtn", "genai"), TRAINED[fixture], **options)
    for reply, part in zip(said.replies, TRAINED[fixture].values(), strict=True):
        assert part in reply
    exact = logits_in_calls(open_program(make_bundle(checkpoint, "rtn"), "cpu-plain"), said.tokens, [len(said.tokens)])
    print(f"mean KL {(divergence := mean_kl(said.rows(exact), said.logits)):.1e} at {len(said.positions)} positions")
    assert divergence < 5e-3
    return said
