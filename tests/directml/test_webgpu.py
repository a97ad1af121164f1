"""WebGPU's Direct3D 12 side, on the wheels that Windows users have. Wine's device has no float16."""

import json
import os
import subprocess
import sys

import pytest

from tests.checkpoints import mean_kl
from tests.programs import logits_in_calls, open_program, random_tokens

RUN = """
import json, sys
from runtime import Model
from tests.programs import logits_in_calls
model = Model.load(sys.argv[1], provider="webgpu", context=64)
logits = logits_in_calls(model.decoder, *json.load(sys.stdin))
print(json.dumps([model.notes, model.decoder.runner.device.records(1), logits.tolist()]))
"""


def test_a_gpu_without_float16_replays_the_plain_program_rightly(random_bundle):
    pytest.importorskip("d3d12_shim", reason="needs tests/wine")
    calls = [20, *[1] * 6, 5, 1, 1]
    tokens = random_tokens(sum(calls))
    child = subprocess.run(
        [sys.executable, "-c", RUN, random_bundle],
        input=json.dumps([tokens, calls]).encode(),
        stdout=subprocess.PIPE,
        env=os.environ | {"DML_WEBGPU": "1"},
        check=True,
    )
    notes, replays, logits = json.loads(child.stdout)
    assert "graphs 'webgpu-plain', because" in notes[-1]
    assert replays
    assert mean_kl(logits_in_calls(open_program(random_bundle, "cpu-plain"), tokens, calls), logits) < 1e-5
