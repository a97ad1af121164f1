"""A build checks its folds, its calibration and its graphs, and publishes nothing that fails."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from export.build import build
from export.graphs import tracer
from export.graphs.targets import TARGETS
from export.pipeline import parity
from quantize.feedback import ErrorFeedback
from quantize.rounding import round_to_nearest
from runtime import DeltaportError
from runtime.bundle import WEIGHTS
from tests.checkpoints import llama, mean_kl, reference, save_random
from tests.families import checkpoint_of
from tests.programs import logits_in_calls, open_program, random_tokens

QUICK = {"olive": False, "check": False, "calibration_tokens": 1024}
TOKENS = random_tokens(60)

DEFINITION = """
import torch
from torch import nn

from export import ops
from export.families.llama import Llama
from export.layers import Branch, Head, Parallel, RMSNorm, Residual, parameter
from quantize.groups import Fold, ScaleGroup

class Mine({base}):
    def __init__(self, mlp):
        super().__init__()
        {init}

    def forward(self, x, step):
        return {forward}

    {methods}

class Own(Llama):
    def layer(self, index, weights):
        layer = super().layer(index, weights)
        if index == 1:
            mlp = layer.mlp.branch
            layer.mlp.branch = {branch}
        return layer
"""
READERS = "def readers(self): return self.mlp.readers()"


def definition(forward, branch="Mine(mlp)", init="self.mlp = mlp", methods="", base="Branch"):
    """Llama, with another branch in place of the second layer's MLP."""
    return DEFINITION.format(forward=forward, branch=branch, init=init, methods=methods, base=base)


def build_own(source, checkpoint, folder, **options):
    (file := folder / "mine.py").write_text(source)
    return build(checkpoint, folder / "out", definition=file, **QUICK | options)


def transformers_logits(checkpoint, branch):
    """With `branch(x, mlp(x))` in place of the second layer's MLP."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    model.model.layers[1].mlp.register_forward_hook(lambda _, inputs, output: branch(inputs[0], output))
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its norms have loud channels, so that AWQ has much to scale."""
    folder = save_random(llama(), tmp_path_factory.mktemp("loud"))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in ("model.layers.1.post_attention_layernorm.weight", "model.norm.weight"):
        tensors[name] *= torch.where(torch.arange(64) % 8 == 0, 2.5, 0.25)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def divergence(expected, folder):
    return mean_kl(expected, logits_in_calls(open_program(folder, "cpu"), TOKENS, [len(TOKENS)]))


BESIDE = {"forward": "3 * x", "branch": "Parallel(mlp=mlp, mine=Mine(mlp))", "init": ""}
GAIN = "def scale_groups(self): return [ScaleGroup((self.mlp.up,), (Fold(self.gain),))]"
GAINED = "3 * x + self.mlp(x * self.gain.to(x.device))"


@pytest.fixture(scope="module")
def tripled(checkpoint, tmp_path_factory):
    """The logits with 3 x added to the MLP, and how far plain rounding lies from them."""
    expected, folder = transformers_logits(checkpoint, lambda x, y: y + 3 * x), tmp_path_factory.mktemp("tripled")
    exact, rounded = (
        divergence(expected, build_own(definition(**BESIDE), checkpoint, folder, quant=quant).folder)
        for quant in ("none", "rtn")
    )
    assert exact < 1e-6
    return expected, rounded


@pytest.mark.parametrize(
    ("source", "warns"),
    [
        (definition(**BESIDE), False),
        (definition(**BESIDE, base="nn.Module"), False),
        (definition("3 * x + self.mlp(x)", methods=READERS), True),
        (definition(GAINED, init="self.mlp, self.gain = mlp, parameter(torch.ones(64))", methods=GAIN), False),
        (definition(GAINED, init="self.mlp, self.gain = mlp, torch.ones(64)", methods=GAIN), True),
    ],
    ids=["no readers", "no branch", "too few readers", "a fold in a new parameter", "a fold that is not stored"],
)
def test_awq_keeps_the_function_of_any_branch(checkpoint, tripled, tmp_path, caplog, source, warns):
    expected, rounded = tripled
    assert divergence(expected, build_own(source, checkpoint, tmp_path).folder) < 0.7 * rounded
    assert ("layers.1 is calibrated without 1 of its scale groups" in caplog.text) == warns


def test_awq_keeps_the_function_of_a_final_norm_that_takes_no_scale(checkpoint, make_bundle, tmp_path):
    source = definition("self.mlp(x)") + (
        "    def head(self, weights):\n"
        "        return Head(Offset(weights('model.norm.weight', 64) - 1, self.config.rms_norm_eps))\n"
        "class Offset(RMSNorm):\n"
        "    def forward(self, x): return ops.rms_norm(x, 1 + self.weight, self.eps)"
    )
    expected, bundle = reference(checkpoint)(TOKENS), build_own(source, checkpoint, tmp_path)
    assert divergence(expected, bundle.folder) < divergence(expected, make_bundle(checkpoint, "rtn"))


@pytest.mark.parametrize(
    ("forward", "branch"),
    [
        ("(step.positions < 2.5)[:, None] * y", lambda x, y: (torch.arange(60) < 3)[:, None] * y),
        ("y + x.sum(1, dtype=torch.float32)[:, None] / 8", lambda x, y: y + x.sum(-1, keepdim=True) / 8),
        ("torch.cat([y[:, 1:], self.one.expand(len(x), 1)], 1)", lambda x, y: F.pad(y[..., 1:], (0, 1), value=1)),
    ],
)
def test_a_layer_of_ones_own_gives_pytorchs_result(checkpoint, tmp_path, forward, branch):
    source = definition(
        f"(lambda y: {forward})(self.mlp(x))", init="self.mlp, self.one = mlp, parameter(torch.ones(1))"
    )
    bundle = build_own(source, checkpoint, tmp_path, quant="none")
    assert divergence(transformers_logits(checkpoint, branch), bundle.folder) < 1e-6


def test_layers_may_share_a_buffer_and_have_no_parameters(checkpoint, tmp_path):
    source = definition("x * self.gain", init="self.register_buffer('gain', GAIN)", base="nn.Module")
    source += "    ignored = ('.layers.',)\n    def layer(self, index, weights): return Mine(None)\n"
    source += "GAIN = torch.arange(64.0)"
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    expected = model.lm_head(model.model.norm(model.model.embed_tokens(torch.tensor(TOKENS)) * torch.arange(64) ** 2))
    assert divergence(expected, build_own(source, checkpoint, tmp_path, quant="none").folder) < 1e-6


IGNORES_COUNT = "step.recur(self, 'last', (1, 64), lambda x, last, count: ops.delay(x, last, None), x)"


@pytest.mark.parametrize(
    ("forward", "quant", "message"),
    [
        ("x / len(x)", "rtn", "div.* needs the number of tokens"),
        ("x[:1].expand(len(x), -1)", "awq", "differ from PyTorch in layers.1"),
        ("x[:1].expand(len(x), -1)", "none", "differ from PyTorch in layers.1"),
    ],
)
def test_a_build_that_fails_leaves_the_earlier_bundle(checkpoint, make_bundle, tmp_path, forward, message, quant):
    earlier = make_bundle(checkpoint, "rtn")
    output = shutil.copytree(earlier, tmp_path / "out")
    with pytest.raises(DeltaportError, match=message):
        build_own(definition(forward), checkpoint, tmp_path, quant=quant)
    assert {f.name: f.read_bytes() for f in output.iterdir()} == {f.name: f.read_bytes() for f in earlier.iterdir()}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (definition("x.bfloat16()"), "computes in torch.bfloat16"),
        (definition("x * (len(x) % 7)"), "differ from PyTorch in layers.1"),
        (definition("x.cumsum(0)"), "differ from PyTorch in layers.1"),
        (definition(IGNORES_COUNT), "'dml' differ from PyTorch in layers.1"),
        (definition("x", init="self.register_buffer('ids', torch.arange(3))"), "branch.ids is torch.int64"),
    ],
    ids=["bfloat16", "a hidden length", "no state", "a state that ignores count", "integers"],
)
def test_a_layer_that_graphs_cannot_compute_is_refused(checkpoint, tmp_path, source, message):
    with pytest.raises(DeltaportError, match=message):
        build_own(source, checkpoint, tmp_path, quant="rtn")
    assert not (tmp_path / "out").exists()


def test_a_wrong_lowering_fails_even_an_unchecked_build(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setitem(tracer._LOWERINGS, "silu", (lambda t, x: x * (1.1 * x).sigmoid(), False))
    with pytest.raises(DeltaportError, match=r"'cpu-fused' differ from PyTorch in layers\.0"):
        build(checkpoint, tmp_path / "out", quant="rtn", check=False)


@pytest.mark.parametrize("program", ["dml", "dml-plain", "webgpu-fused", "webgpu"])
def test_a_fault_in_one_gpu_program_fails_the_build(checkpoint, tmp_path, monkeypatch, program):
    monkeypatch.setitem(TARGETS[program].lowerings, "deltaport::rotate", lambda t, x, cos, sin: x)
    with pytest.raises(DeltaportError, match=f"'{program}' differ from PyTorch in layers.0"):
        build(checkpoint, tmp_path / "out", quant="rtn")


def test_only_the_first_of_equal_layers_is_run(checkpoint, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(parity, "_check_part", lambda stored, part, programs: checked.append(part))
    build(checkpoint, tmp_path / "out", quant="rtn", check=False)
    assert checked == ["layers.0", "head"]


@pytest.mark.parametrize("family", ["qwen2.5", "qwen3.5-moe"])
def test_whatever_calibration_makes_worse_keeps_plain_rounding(family, tmp_path, tmp_path_factory, monkeypatch):
    """Every layer, expert and head does here, so that no trace of the folds may be left."""
    monkeypatch.setattr(ErrorFeedback, "quantize", lambda self, weight: round_to_nearest(-weight, self.form))
    monkeypatch.setattr("export.calibration.parts.search_grids", round_to_nearest)
    checkpoint = checkpoint_of(family, tmp_path_factory)
    awq, rtn = (build(checkpoint, tmp_path / quant, quant=quant, **QUICK) for quant in ("awq", "rtn"))
    assert awq.manifest.files[WEIGHTS] == rtn.manifest.files[WEIGHTS]
