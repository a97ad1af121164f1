"""A bundle that has changed is refused, before a load and after one."""

import json
import shutil
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from runtime import Conversation, DeltaportError, Model
from runtime.bundle import Bundle, integrity
from runtime.doctor.bundle import check_bundle
from tests.checkpoints import edit_config
from tests.gpus import DATA


@pytest.fixture
def folder(random_bundle, tmp_path):
    return shutil.copytree(random_bundle, tmp_path / "copy")


def greedy(model):
    return list(model.generate([1, 2, 3], 8, temperature=0, ignore_stop=True))


def with_one_byte_changed(content, random):
    changed = bytearray(content)
    changed[random.integers(len(content))] ^= int(random.choice([1, 2, 4, random.integers(1, 256)]))
    return changed


def test_any_changed_or_missing_file_is_refused(folder):
    random = np.random.default_rng(0)
    for file in sorted(set(folder.iterdir()) - {folder / "manifest.json"}):
        whole = file.read_bytes()
        file.write_bytes(with_one_byte_changed(whole, random))
        with pytest.raises(DeltaportError, match=f"{file.name} is damaged"):
            Bundle.open(folder)
        file.unlink()
        with pytest.raises(DeltaportError, match=f"has no {file.name}"):
            Bundle.open(folder)
        file.write_bytes(whole)


def test_any_changed_byte_of_the_manifest_is_refused_or_changes_nothing(folder):
    file, random, expected = folder / "manifest.json", np.random.default_rng(0), Bundle.open(folder).manifest
    whole = file.read_bytes()
    for changed in [with_one_byte_changed(whole, random) for _ in range(400)] + [
        whole.replace(b'"digest"', b'"dige5t"'),
        whole.replace(b'"format_version":2', b'"format_version":1'),
        whole.replace(b'"provider":"dml"', b'"provider":"dmm"', 1),
    ]:
        file.write_bytes(changed)
        with suppress(DeltaportError):
            assert Bundle.open(folder).manifest == expected
    file.write_text(json.dumps(json.loads(whole), indent=2), "utf-16")
    assert Bundle.open(folder).manifest == expected


@pytest.mark.parametrize("version", [1, 2])
def test_large_files_are_read_again_only_when_they_change_and_by_the_doctor(version, tmp_path, monkeypatch):
    folder = shutil.copytree(DATA / f"bundle-v{version}", tmp_path / "copy")
    monkeypatch.setattr(integrity, "_WORTH_REMEMBERING", 0)
    Bundle.open(folder)
    with monkeypatch.context() as patch:
        patch.setattr(integrity.hashlib, "file_digest", None)
        Bundle.open(folder)
        with pytest.raises(TypeError, match="not callable"):
            next(check_bundle(Namespace(bundle=folder)))
    with (folder / "weights.bin").open("r+b") as weights:
        weights.seek(4096)
        weights.write(bytes(2**12))
    with pytest.raises(DeltaportError, match=r"weights\.bin is damaged"):
        Bundle.open(folder)


@pytest.mark.parametrize("other", ["bundle-v1", "bundle-v2"])
def test_copying_another_bundle_over_a_loaded_one_gives_a_clear_error(folder, other):
    model = Model.load(folder, "cpu")
    reply = model.generate([1, 2, 3], 40, ignore_stop=True)
    next(reply)
    shutil.copytree(DATA / other, folder, dirs_exist_ok=True)
    for work in (lambda: reply, lambda: model.stream_logits([1, 2])):
        with pytest.raises(DeltaportError, match="has changed since the model was loaded"):
            list(work())


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
def test_onnx_runtime_maps_no_weights_that_a_copy_could_cut_short_within_a_call(folder):
    greedy(model := Model.load(folder, "cpu"))
    del model.decoder.runner._embedding
    assert str(model.bundle.folder) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows replaces no open file")
def test_a_loaded_model_goes_on_when_a_new_build_takes_its_folder(folder):
    expected = greedy(model := Model.load(folder, "cpu", speculate=False))
    shutil.rmtree(folder)
    shutil.copytree(DATA / "bundle-v2", folder)
    assert greedy(model) == expected


def test_a_state_from_a_build_with_another_rope_theta_is_recomputed(random_checkpoint, make_bundle, folder, tmp_path):
    checkpoint = shutil.copytree(random_checkpoint, tmp_path / "checkpoint")
    rope = json.loads((checkpoint / "config.json").read_bytes())["rope_parameters"]
    edit_config(checkpoint, rope_parameters=rope | {"rope_theta": 500.0})
    first, other = (Model.load(each, "cpu") for each in (folder, make_bundle(checkpoint, "rtn")))
    assert first.bundle.manifest.files["weights.bin"] == other.bundle.manifest.files["weights.bin"]
    with (chat := Conversation(first, max_tokens=2)).ask("Hello") as reply:
        reply.read()
    chat.save(tmp_path / "chat.json")
    assert [Conversation(model).load(tmp_path / "chat.json") for model in (first, other)] == [True, False]
