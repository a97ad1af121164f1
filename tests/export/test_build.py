import json
import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from export import build as command
from export.build import build, model_bytes, summary
from export.calibration.layerwise import FloatModel, StoredModel
from export.pipeline import assemble, layout
from export.pipeline.source import Source
from export.step import Step
from quantize.corpus import built_in_held_out
from runtime import DeltaportError, Model
from runtime.bundle import ALIGNMENT, Bundle
from runtime.errors import run_command
from tests.checkpoints import llama, mean_kl, qwen, reference, save_random

QUICK = {"olive": False, "check": False, "calibration_tokens": 4096}
CPU = torch.device("cpu")
TEXT = list(b"Nobody had wound the clock since Sunday, and the shop was very quiet. " * 3)


def stored_logits(checkpoint, bundle, tokens):
    model = StoredModel(Source.open(checkpoint).definition, CPU, bundle)
    return model.logits(*model.last_states([torch.as_tensor(tokens)], "")).numpy()


def kl(checkpoint, bundle):
    tokens = Source.open(checkpoint).windows(built_in_held_out(), 512, 1)[0].tolist()
    return mean_kl(reference(checkpoint)(tokens), stored_logits(checkpoint, bundle, tokens))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_random(llama(num_hidden_layers=1), tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize(
    "config",
    [
        qwen(3, tie_word_embeddings=True),
        llama(hidden_size=72, head_dim=16, intermediate_size=100, attention_bias=True, mlp_bias=True),
    ],
    ids=["tied qwen", "llama that no block divides"],
)
def test_awq_beats_rounding_and_the_runtime_reads_what_was_written(config, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "SLAB_WEIGHTS", 100 * 64)  # so that a table takes several slabs
    checkpoint = save_random(config, tmp_path / "checkpoint")
    awq, rtn = (build(checkpoint, tmp_path / quant, quant=quant, **QUICK) for quant in ("awq", "rtn"))
    assert kl(checkpoint, awq) < 0.9 * kl(checkpoint, rtn)  # random weights have little structure to use

    model = Model.load(awq.folder, "cpu", context=256)
    assert mean_kl(stored_logits(checkpoint, awq, TEXT), model.logits(TEXT)) < 0.1 * kl(checkpoint, awq)
    assert ("embedding.weight" in awq.manifest.matrices) != config.tie_word_embeddings
    assert all(tensor.offset % ALIGNMENT == 0 for tensor in awq.manifest.tensors.values())
    report = awq.manifest.build
    assert report["settings"]["calibration"]["tokens"] == 4096
    assert report["matrix_errors"].keys() == awq.manifest.matrices.keys()
    assert len(report["layer_errors"]) == config.num_hidden_layers


def test_without_quantization_the_stored_weights_are_the_model(random_checkpoint, make_bundle):
    bundle = Bundle.open(make_bundle(random_checkpoint, "none"))
    assert not bundle.manifest.matrices
    assert kl(random_checkpoint, bundle) < 1e-8


def test_awq_has_far_less_divergence_than_rounding_on_a_trained_model(tiny_checkpoint, tiny_bundle, make_bundle):
    rounded = Bundle.open(make_bundle(tiny_checkpoint, "rtn"))
    assert kl(tiny_checkpoint, Bundle.open(tiny_bundle)) < 0.7 * kl(tiny_checkpoint, rounded)


def test_the_draft_layer_still_predicts_after_calibration(tiny_checkpoint, tiny_bundle):
    source = Source.open(tiny_checkpoint)
    tokens = source.windows(built_in_held_out(), 256, 1)[0]

    def drafted(model):
        head, (states,) = model.load("head"), model.last_states([tokens], "")
        x = model.load("draft")(head.unscaled(states)[:-1], model.embed(tokens[1:]), Step.start(255))
        return head.draft_norm(x) @ model.table(slice(None)).T

    stored = StoredModel(source.definition, CPU, Bundle.open(tiny_bundle))
    assert mean_kl(drafted(FloatModel(source.definition, CPU)), drafted(stored)) < 0.05


def test_max_size_is_kept_and_more_room_buys_accuracy(small, tmp_path):
    plain = build(small, tmp_path / "plain", **QUICK)
    limit = model_bytes(plain) + 12_000
    larger = build(small, tmp_path / "larger", max_size=f"{limit / 1000}kB", **QUICK)
    assert limit - 3000 < model_bytes(larger) <= limit
    assert {matrix.bits for matrix in larger.manifest.matrices.values()} == {4, 8}
    assert kl(small, larger) < 0.7 * kl(small, plain)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, True), ({"draft": False}, False), ({"max_size": "18MB"}, False), ({"max_size": "18MB", "draft": True}, True)],
)
def test_a_large_draft_layer_gives_way_to_max_size(tiny_checkpoint, options, kept):
    assert ("draft" in Source.open(tiny_checkpoint, command.Settings.parse(**options)).definition.parts) == kept


def test_a_bundle_too_large_to_load_is_measured_layer_by_layer(small, tmp_path, monkeypatch):
    loaded = build(small, tmp_path / "loaded", quant="rtn").manifest.build["check"]
    monkeypatch.setattr(assemble, "LOADABLE_SHARE", 0)
    bundle = build(small, tmp_path / "streamed", quant="rtn")
    assert bundle.manifest.build["check"]["scores"]["kl"] == pytest.approx(loaded["scores"]["kl"], rel=0.1)
    assert "too large" in summary(bundle)
    recorded = [json.loads((tmp_path / name / "selftest.json").read_bytes()) for name in ("loaded", "streamed")]
    torch.testing.assert_close(*(torch.tensor(each["logits"]) for each in recorded), atol=0.01, rtol=0)


def test_a_base_model_calibrates_on_chats_as_plain_text(small, tmp_path):
    base = shutil.copytree(small, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    line = json.dumps(
        {"messages": [{"role": "user", "content": "A question. " * 9}, {"role": "assistant", "content": "No."}]}
    )
    (tmp_path / "chats.jsonl").write_text(f"{line}\n" * 10)
    report = build(base, tmp_path / "out", calibration=tmp_path / "chats.jsonl", olive=False).manifest.build
    assert report["settings"]["calibration"]["tokens"] == 1024
    assert report["check"]["prompt"] == "A violin is"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--max-size 10kB", "cannot be built within .* weights alone take"),
        ("--max-size 50kB", "cannot be built within .* it takes"),
        ("--max-size big", "max.size: could not"),
        ("--max-size 1GB --quant none", "cannot be met without quantizing"),
        ("--max-size 1GB --block 64", "chooses blocks"),
        ("--calibration short.txt", "short.txt: too little text: it has 12 tokens, and 512 are needed"),
        ("--calibration missing.txt", "No such file.*missing.txt"),
        ("--calibration short.txt --quant rtn", "no use for --calibration"),
        ("--calibration-tokens 2000000", "less than or equal to 1048576"),
        ("-o short.txt", "is a file"),
        ("-o notes", "other files than a bundle's, such as manifest.json"),
        ("-o .", "cannot be renamed"),
    ],
)
def test_a_bad_request_ends_with_one_line_and_changes_nothing(small, tmp_path, monkeypatch, arguments, cause):
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "manifest.json").write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["build", str(small), *arguments.split()])
    monkeypatch.setattr(command, "show_progress", lambda: None)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}.*$"):
        run_command(command.main)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["chat.json", "mine.onnx"])
def test_a_bundle_with_a_users_file_in_it_is_not_replaced(random_checkpoint, random_bundle, tmp_path, name):
    output = shutil.copytree(random_bundle, tmp_path / "out")
    (output / name).write_text("mine")
    with pytest.raises(DeltaportError, match=name):
        build(random_checkpoint, output, quant="rtn")
    assert (output / name).read_text() == "mine"


@pytest.mark.parametrize("quant", ["awq", "rtn", "none"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.down_proj.weight", "lm_head.weight"])
def test_nan_weights_are_refused_by_name(small, tmp_path, name, quant):
    damaged = shutil.copytree(small, tmp_path / "damaged")
    tensors = load_file(small / "model.safetensors")
    tensors[name][-1, -1] = torch.nan
    save_file(tensors, damaged / "model.safetensors")
    with pytest.raises(DeltaportError, match=f"{name} .* NaN"):
        build(damaged, tmp_path / "out", quant=quant, **QUICK)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("library", "function", "lacking"), [(psutil, "virtual_memory", "memory"), (shutil, "disk_usage", "disk")]
)
def test_a_build_that_cannot_fit_is_refused_before_it_starts(small, tmp_path, monkeypatch, library, function, lacking):
    monkeypatch.setattr(library, function, lambda *_: SimpleNamespace(total=1000, available=1000, free=1000))
    with pytest.raises(DeltaportError, match=f"needs about .* of {lacking}"):
        build(small, tmp_path / "out", **QUICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU that PyTorch can use")
@pytest.mark.parametrize("options", [{}, {"max_size": "1GB"}])
def test_a_gpu_calibrates_as_well_as_the_cpu_and_repeats_its_bytes(random_checkpoint, tmp_path, options):
    devices = {"cpu": "cpu", "gpu": "auto", "again": "cuda"}
    cpu, gpu, again = (
        build(random_checkpoint, tmp_path / name, device=device, **QUICK | options) for name, device in devices.items()
    )
    assert gpu.manifest.build["settings"]["device"] == "cuda"
    assert gpu.manifest.files == again.manifest.files
    assert kl(random_checkpoint, gpu) < 1.3 * kl(random_checkpoint, cpu)
