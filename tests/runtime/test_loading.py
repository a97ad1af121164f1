"""Opening bundles, choosing a device, the self-test, and the doctor and bench commands."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import onnx
import onnxruntime as ort
import pytest

from runtime import DeltaportError, Model, machine
from runtime.providers.adapters import Adapter, choose_adapter
from runtime.devices import device_errors
from tests.faults import swap_operator

without_directml = pytest.mark.skipif("DmlExecutionProvider" in ort.get_available_providers(), reason="has DirectML")


@pytest.fixture
def folder(random_bundle, tmp_path):
    return shutil.copytree(random_bundle, tmp_path / "bündel 模型")


def command(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, encoding="utf-8")


def edit_manifest(folder, old, new):
    text = json.dumps(json.loads((folder / "manifest.json").read_bytes()))
    assert old in text
    (folder / "manifest.json").write_text(text.replace(old, new))


def point_graphs_outside(folder):
    shutil.copy(folder / "weights.bin", folder.parent)
    for file in folder.glob("cpu*.onnx"):
        model = onnx.load(file, load_external_data=False)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = "../weights.bin" if entry.key == "location" else entry.value
        file.write_bytes(model.SerializeToString())


FAULTS = {
    "not a bundle": lambda f: (f / "manifest.json").unlink(),
    "manifest.json is damaged": lambda f: (f / "manifest.json").write_text('{"format_version": 1, "na'),
    "cut short": lambda f: (f / "weights.bin").write_bytes(b"x" * 100),
    "has no weights.bin": lambda f: (f / "weights.bin").unlink(),
    "has no dml-head.onnx": lambda f: (f / "dml-head.onnx").unlink(),
    "needs a newer deltaport": lambda f: edit_manifest(f, '"format_version": 1', '"format_version": 99'),
    "graphs.head": lambda f: edit_manifest(f, '"dml-head.onnx"', '"../dml-head.onnx"'),
    "ONNX Runtime failed.*(escapes|outside)": point_graphs_outside,
    "ONNX Runtime failed": lambda f: [file.write_bytes(file.read_bytes()[:999]) for file in f.glob("cpu*body.onnx")],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_bundle_is_refused_in_one_line(folder, message):
    FAULTS[message](folder)
    with pytest.raises(DeltaportError, match=message) as raised:
        Model.load(folder, "cpu")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("options", [{"provider": "cuda"}, {"context": 10**9}, {"context": 0}, {"threads": 0}])
def test_bad_options_are_refused(random_bundle, options):
    with pytest.raises(DeltaportError, match=next(iter(options))):
        Model.load(random_bundle, **options)


@without_directml
def test_the_cpu_is_never_taken_silently(random_bundle, caplog):
    with pytest.raises(DeltaportError, match="cannot use DirectML"):
        Model.load(random_bundle, "dml")
    assert Model.load(random_bundle).provider == "cpu"
    assert "Running on the CPU, not on DirectML: this ONNX Runtime has no DirectML" in caplog.text


def test_the_self_test_catches_wrong_graphs_even_after_a_pass(folder):
    expected = list(Model.load(folder, "cpu").generate([1, 2, 3], 2, temperature=0))
    for name in ("cpu-fused-body.onnx", "cpu-body.onnx"):
        swap_operator(folder / name)
    model = Model.load(folder, "cpu")
    assert "'cpu-plain', because the graphs 'cpu' compute wrong logits" in model.notes[-1]
    assert list(model.generate([1, 2, 3], 2, temperature=0)) == expected

    swap_operator(folder / "cpu-plain-body.onnx")
    with pytest.raises(DeltaportError, match="wrong logits"):
        Model.load(folder, "cpu")
    doctor = command("runtime.doctor", folder, "--provider", "cpu")
    assert (doctor.returncode, "do NOT match" in doctor.stdout) == (1, True)


@pytest.mark.parametrize(("wanted", "index"), [(None, 1), (0, 0), ("0", 0), ("780m", 0), ("radeon", 1)])
def test_an_adapter_is_chosen_by_memory_index_or_name(wanted, index):
    adapters = [Adapter(0, "AMD Radeon 780M", "1", 2**29, 2**33), Adapter(1, "AMD Radeon RX 7700S", "1", 2**33, 2**33)]
    assert choose_adapter(adapters, wanted).index == index
    with pytest.raises(DeltaportError, match=r"This machine has: 0 \(AMD Radeon 780M\)"):
        choose_adapter(adapters, 7)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (RuntimeError("Exception(2) tid(4) 887A0006 The GPU will not respond"), "Windows reset the GPU"),
        (UnicodeDecodeError("utf-8", b"8007000E Nicht gen\xfcgend Speicher", 18, 19, "invalid"), "Lower --context"),
    ],
)
def test_device_failures_say_what_to_change(error, advice):
    with pytest.raises(DeltaportError, match=advice), device_errors():
        raise error


def test_the_doctor_explains_the_clash_of_the_two_wheels(monkeypatch):
    monkeypatch.setattr(
        machine.metadata, "distributions", lambda name: [SimpleNamespace(version="1")] * ("gpu" not in name)
    )
    (problem,) = [text for well, text in machine.installation() if not well]
    assert "pip uninstall -y onnxruntime onnxruntime-directml" in problem


def test_the_doctor_starts_without_onnx_runtime():
    code = (
        "import runpy, sys; sys.modules['onnxruntime'] = None; runpy.run_module('runtime.doctor', run_name='__main__')"
    )
    doctor = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (doctor.returncode, doctor.stderr, "does not load" in doctor.stdout) == (1, "", True)


def test_the_doctor_passes_a_sound_bundle(folder):
    doctor = command("runtime.doctor", folder, "--provider", "cpu")
    assert (doctor.returncode, "match the build's" in doctor.stdout) == (0, True)


def test_bench_reports_json(random_bundle):
    bench = command("runtime.bench", random_bundle, "--json", "--provider=cpu", "--context=600", "--repeats=1")
    timings = json.loads(bench.stdout)
    assert (timings["provider"], list(timings["decode_tokens_per_second"])) == ("cpu", ["1", "512"])
