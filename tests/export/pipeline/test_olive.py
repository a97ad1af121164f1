import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F

from export.build import build
from quantize.corpus import built_in_held_out
from runtime import DeltaportError
from runtime.providers.device import VERSION
from runtime.text.prompt import Tokenizer
from tests.checkpoints import mean_kl
from tests.families import checkpoint_of, torch_logits
from tests.genai import chat

ROOT = Path(__file__).parents[3]
WATCHED = """
import os, runpy, sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os.write(2, f"network use: {event} {arguments}".encode())
        os._exit(99)

sys.addaudithook(refuse)
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def run_without_network(module, *arguments, folder, status=0, **variables):
    """Ends the command at its first use of the network. It does not run as CI, in which Olive is quiet anyway."""
    markers = ("CI", "GITHUB_ACTIONS", "TF_BUILD", "HF_HUB_OFFLINE")
    environment = {name: value for name, value in os.environ.items() if name not in markers}
    environment |= {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", **variables}
    command = [sys.executable, "-c", WATCHED, module, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == status, done.stderr
    return done


def run_sample(workflow, checkpoint, folder, status=0):
    shutil.copytree(ROOT / "samples" / "olive", folder / "samples" / "olive")
    files = "--run-config", f"samples/olive/{workflow}", "--package-config", "samples/olive/passes.json"
    return run_without_network("olive", "run", *files, "-m", checkpoint, folder=folder, status=status, CI="1")


@pytest.fixture(scope="module")
def direct(random_checkpoint, tmp_path_factory):
    return build(random_checkpoint, tmp_path_factory.mktemp("direct") / "out", olive=False, calibration_tokens=8192)


def test_the_command_builds_through_olive_without_the_network_and_reports(random_checkpoint, direct, tmp_path):
    arguments = random_checkpoint, "-o", "my модель", "--calibration-tokens", 8192
    done = run_without_network("export.build", *arguments, folder=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["my модель"]
    for file in direct.folder.iterdir():
        assert (tmp_path / "my модель" / file.name).read_bytes() == file.read_bytes()
    assert "of memory" in done.stderr
    assert "left" in done.stderr
    assert f"KL divergence from the float model: {direct.manifest.build['check']['scores']['kl']:.4f}" in done.stdout
    assert "> What is a violin?" in done.stdout
    assert "python -m runtime.chat" in done.stdout


def test_the_sample_runs_through_olives_own_command(random_checkpoint, direct, tmp_path):
    run_sample("workflow.json", random_checkpoint, tmp_path)
    manifest = tmp_path / "bundles" / "olive" / "manifest.json"
    assert json.loads(manifest.read_bytes())["files"] == direct.manifest.files
    assert len(list(tmp_path.rglob("weights.bin"))) == 1


@pytest.fixture(scope="module")
def models(random_checkpoint, tmp_path_factory):
    """What the sample with a stock pass and an evaluator leaves. Its weights are those of `direct`."""
    if VERSION < (1, 25, 1):
        pytest.skip("this version of ONNX Runtime has no fused scan")
    run_sample("genai.json", random_checkpoint, folder := tmp_path_factory.mktemp("sample"))
    return folder / "models"


def test_olives_evaluator_measures_the_model_that_a_stock_pass_has_changed(models, random_checkpoint, direct):
    built, optimized = (onnx.load(models / name / "model.onnx").graph for name in ("built", "optimized"))
    assert len(optimized.node) < len(built.node)
    assert (models / "built" / "weights.bin").read_bytes() == (direct.folder / "weights.bin").read_bytes()

    windows = torch.tensor(Tokenizer.open(direct).encode("\n\n".join(built_in_held_out()))[:512]).view(2, 256)
    logits = torch.stack([torch_logits(random_checkpoint, tokens.tolist(), direct.folder) for tokens in windows])
    loss = F.cross_entropy(logits[:, :-1, : direct.manifest.vocabulary].mT, windows[:, 1:])
    metrics = json.loads((models / "optimized" / "metrics.json").read_bytes())
    assert metrics["quality-perplexity"]["value"] == pytest.approx(loss.exp().item(), rel=5e-3)
    assert metrics["prefill-avg"]["value"] > 0


def test_genai_runs_the_model_that_olive_saves(models, random_checkpoint, direct):
    said = chat(models / "optimized")
    assert mean_kl(said.rows(torch_logits(random_checkpoint, said.tokens, direct.folder)), said.logits) < 1e-3


def test_a_failed_pass_fails_olives_own_command(tmp_path, tmp_path_factory):
    done = run_sample("genai.json", checkpoint_of("falcon-h1", tmp_path_factory), tmp_path, status=1)
    assert "does not support model_type 'falcon_h1'" in done.stderr.splitlines()[-1]


def test_an_input_model_that_means_other_weights_is_refused(random_checkpoint, tmp_path):
    from olive.hardware import DEFAULT_CPU_ACCELERATOR
    from olive.model import HfModelHandler

    from export.pipeline.passes import DeltaportAwq, PassFailed

    config = DeltaportAwq.generate_config(DEFAULT_CPU_ACCELERATOR, {"output": str(tmp_path / "out")})
    for fault, fields in {
        "adapter_path": {"adapter_path": tmp_path},
        "variant": {"load_kwargs": {"variant": "a"}},
    }.items():
        with pytest.raises(PassFailed, match=fault):
            DeltaportAwq(DEFAULT_CPU_ACCELERATOR, config).run(HfModelHandler(random_checkpoint, **fields), tmp_path)


def test_an_error_inside_a_pass_reaches_the_caller(random_checkpoint, tmp_path, capfd):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(DeltaportError, match="too little text"):
        build(random_checkpoint, tmp_path / "out", calibration=tmp_path / "short.txt")
    assert capfd.readouterr() == ("", "")
