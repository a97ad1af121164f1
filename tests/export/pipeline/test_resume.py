import errno
import multiprocessing
import os
import random
import shutil
import sys

import psutil
import pytest
from safetensors.torch import load_file, save_file

from export.build import build
from export.calibration.parts import PlainParts
from export.pipeline.workspace import Workspace
from runtime import DeltaportError
from tests.checkpoints import llama, save_random
from tests.programs import build_only

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

OPTIONS = {"olive": False, "check": False, "calibration_tokens": 512, "device": "cpu"}
FILE_EVENTS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_random(llama(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(checkpoint, tmp_path_factory):
    return contents(build(checkpoint, tmp_path_factory.mktemp("whole") / "out", **OPTIONS).folder)


@pytest.fixture(scope="module")
def older(checkpoint, tmp_path_factory):
    return build(checkpoint, tmp_path_factory.mktemp("older") / "out", **OPTIONS, quant="rtn").folder


@pytest.fixture(scope="module")
def processes():
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "export.build", "tests.checkpoints", __name__])
    return context


class Parts:
    """Records the parts that builds write, and makes one of them fail once, after it has written."""

    def __init__(self, monkeypatch, failing, error):
        self.written, write = [], PlainParts.write

        def spy(parts, part):
            write(parts, part)
            self.written.append(part)
            if part == failing and self.written.count(part) == 1:
                raise error

        monkeypatch.setattr(PlainParts, "write", spy)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")], ids=repr)
def test_a_stopped_build_resumes_at_its_layer_and_spares_the_old_bundle(
    checkpoint, expected, older, tmp_path, monkeypatch, error
):
    output, parts = shutil.copytree(older, tmp_path / "out"), Parts(monkeypatch, "layers.1", error)
    with pytest.raises((KeyboardInterrupt, DeltaportError), match=r"^$|No space left .* same command resumes"):
        build(checkpoint, output, **OPTIONS)
    assert contents(output) == contents(older)
    assert list(tmp_path.rglob("manifest.json")) == [output / "manifest.json"]

    build(checkpoint, output, **OPTIONS)
    assert parts.written == ["layers.0", "layers.1", "layers.1", "head"]
    assert contents(output) == expected
    assert list(tmp_path.iterdir()) == [output]


def test_a_thorough_build_resumes_with_the_couplings_that_it_measured(checkpoint, tmp_path, monkeypatch):
    options = OPTIONS | {"thorough": True}
    whole = contents(build(checkpoint, tmp_path / "whole", **options).folder)
    Parts(monkeypatch, "layers.1", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        build(checkpoint, tmp_path / "out", **options)
    assert contents(build(checkpoint, tmp_path / "out", **options).folder) == whole
    monkeypatch.setattr(Workspace, "find", lambda *_: None)
    assert contents(build(checkpoint, tmp_path / "uncoupled", **options).folder) != whole


def change_a_weight(checkpoint):
    file = checkpoint / "model.safetensors"
    before, tensors = file.stat(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] += 1
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    return {}


@pytest.mark.parametrize("change", [change_a_weight, lambda _: {"block": 64}, lambda _: {"calibration_tokens": 1024}])
def test_old_work_is_never_mixed_with_other_weights_or_settings(checkpoint, tmp_path, monkeypatch, change):
    copy, parts = shutil.copytree(checkpoint, tmp_path / "copy"), Parts(monkeypatch, "head", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        build(copy, tmp_path / "out", **OPTIONS)
    build(copy, tmp_path / "out", **OPTIONS | change(copy))
    assert parts.written == ["layers.0", "layers.1", "head"] * 2


def build_until(checkpoint, output, moment, counter):
    """Dies without any cleanup just before its file operation number `moment`."""

    def count(event, arguments):
        if event in FILE_EVENTS and str(output.parent) in str(arguments[0]):
            counter.value += 1
            if counter.value == moment:
                psutil.Process().kill()

    build_only(pytest.MonkeyPatch())
    sys.addaudithook(count)
    build(checkpoint, output, **OPTIONS)


def test_a_build_killed_at_twenty_moments_always_finishes_with_the_same_bytes(
    checkpoint, expected, older, tmp_path, processes
):
    def run(moment):
        output, counter = shutil.copytree(older, tmp_path / str(moment) / "out"), processes.RawValue("i")
        child = processes.Process(target=build_until, args=(checkpoint, output, moment, counter))
        child.start()
        child.join()
        assert (child.exitcode == 0) == (moment == 0)
        return output, counter.value

    _, total = run(0)
    # Most at random, and all of the last ones, which put the new bundle in the old one's place.
    for moment in [*random.Random(0).sample(range(1, total - 9), 10), *range(total - 9, total + 1)]:
        output, _ = run(moment)
        kept = output if output.exists() else output.with_name("out.partial") / "previous"
        assert contents(kept) in (contents(older), expected)
        build(checkpoint, output, **OPTIONS)
        assert contents(output) == expected
        assert list(output.parent.iterdir()) == [output]


def hold(output, claimed, released):
    with Workspace.claim(output):
        claimed.set()
        released.wait()


def test_a_second_build_into_one_folder_is_refused(checkpoint, tmp_path, processes):
    claimed, released = processes.Event(), processes.Event()
    first = processes.Process(target=hold, args=(tmp_path / "out", claimed, released))
    first.start()
    try:
        assert claimed.wait(120)
        with pytest.raises(DeltaportError, match="another build is writing"):
            build(checkpoint, tmp_path / "out", **OPTIONS)
    finally:
        released.set()
        first.join()
    assert not list(tmp_path.iterdir())


def test_a_bundle_that_cannot_be_renamed_stays_and_the_work_is_kept(checkpoint, expected, older, tmp_path, monkeypatch):
    output, parts = shutil.copytree(older, tmp_path / "out"), Parts(monkeypatch, None, None)
    rename = type(output).rename

    def in_use(path, target):
        if path.name == "bundle":
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(output), "rename", in_use)
        with pytest.raises(DeltaportError, match=r"cannot replace .* \(Access is denied\)"):
            build(checkpoint, output, **OPTIONS)
    assert contents(output) == contents(older)
    build(checkpoint, output, **OPTIONS)
    assert parts.written == ["layers.0", "layers.1", "head"]
    assert contents(output) == expected
