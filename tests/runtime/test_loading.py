"""Opening bundles, choosing a device, the self-test, and the doctor and bench commands."""

import json
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from runtime import DeltaportError, Model
from runtime.bundle import Bundle
from runtime.doctor import machine
from runtime.doctor.bundle import check_device
from runtime.providers import adapters
from runtime.providers.adapters import Adapter, choose_adapter, list_adapters
from runtime.providers.errors import device_errors
from tests.faults import edit_graph, rewrite, swap_operator

without_a_gpu = pytest.mark.skipif(any(not each.software for each in list_adapters()), reason="has a GPU")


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

    def edit(graph):
        for entry in (entry for tensor in graph.initializer for entry in tensor.external_data):
            entry.value = "../weights.bin" if entry.key == "location" else entry.value

    for file in folder.glob("cpu*.onnx"):
        edit_graph(file, edit)


FAULTS = {
    "not a bundle": lambda f: (f / "manifest.json").unlink(),
    "manifest.json is damaged": lambda f: (f / "manifest.json").write_text('{"format_version": 1, "na'),
    "cut short": lambda f: (f / "weights.bin").write_bytes(b"x" * 100),
    "has no weights.bin": lambda f: (f / "weights.bin").unlink(),
    "has no dml-head.onnx.gz": lambda f: (f / "dml-head.onnx.gz").unlink(),
    "refers to spare, which is not listed": lambda f: edit_manifest(f, '"of": "state.0"', '"of": "spare"'),
    "needs a newer deltaport": lambda f: edit_manifest(f, '"format_version": 2', '"format_version": 99'),
    "should match pattern": lambda f: edit_manifest(f, '"dml-head.onnx.gz"', '"../dml-head.onnx.gz"'),
    "ONNX Runtime failed.*(escapes|outside)": point_graphs_outside,
    "ONNX Runtime failed": lambda f: [rewrite(file, file.read_bytes()[:999]) for file in f.glob("cpu*body.onnx")],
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


@without_a_gpu
def test_the_cpu_is_never_taken_silently(random_bundle, caplog):
    with pytest.raises(DeltaportError, match="cannot use DirectML"):
        Model.load(random_bundle, "dml")
    assert Model.load(random_bundle).provider == "cpu"
    assert "Running on the CPU, not on DirectML: this ONNX Runtime has no DirectML" in caplog.text
    assert "Nor on WebGPU: " in caplog.text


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
        (RuntimeError("887A0004 The specified device interface is not supported"), "failed: 887A0004 The specified"),
    ],
)
def test_device_failures_say_what_to_change(error, advice):
    with pytest.raises(DeltaportError, match=advice), device_errors():
        raise error


@pytest.mark.parametrize(
    ("platform", "wheels", "well", "advice"),
    [
        ("linux", ["", "-directml"], False, "pip uninstall -y onnxruntime onnxruntime-directml, and then"),
        ("win32", [""], False, "pip install onnxruntime-directml"),
        ("win32", ["-directml", "-windowsml"], False, "overwrite each other's files.*install onnxruntime-windowsml"),
        ("win32", ["-directml"], True, "makes WebGPU faster.*pip install onnxruntime-windowsml"),
        ("win32", ["-windowsml"], True, "^onnxruntime-windowsml 1$"),
    ],
)
def test_the_doctor_knows_the_wheels(monkeypatch, platform, wheels, well, advice):
    installed = {f"onnxruntime{suffix}": [SimpleNamespace(version="1")] for suffix in wheels}
    monkeypatch.setattr(machine.metadata, "distributions", lambda name: installed.get(name, []))
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform=platform))
    *_, (found_well, text) = machine.installation()
    assert (found_well, bool(re.search(advice, text))) == (well, True)


@pytest.mark.parametrize(("own", "shared", "fits"), [(8, 16, False), (24, 16, True), (0, 24, True), (0, 16, False)])
def test_the_doctor_counts_shared_memory_only_for_an_integrated_gpu(random_bundle, own, shared, fits, monkeypatch):
    monkeypatch.setattr(adapters, "is_integrated", lambda index: False)
    manifest = Bundle.open(random_bundle).manifest
    name = "layers.0.mlp.branch.up.weight.codes"
    large = manifest.tensors[name].model_copy(update={"shape": (16, 2**30)})
    manifest = manifest.model_copy(update={"tensors": manifest.tensors | {name: large}})
    card = Adapter(0, "Radeon", "1", own << 30, shared << 30)
    programs = {"dml": manifest.programs["dml"]}
    device = SimpleNamespace(label="DirectML", adapter=card, programs=programs, bundle=Bundle(random_bundle, manifest))
    well, text = next(check_device(device, 2048))
    assert (well, "needs about 16.0 GiB" in text) == (fits, True)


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
