"""The command, as a new user meets it."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from deltaport import finder, store
from runtime import DeltaportError
from runtime.bundle import Bundle
from tests.gpus import DATA

ASK = "--prompt", "Hi", "--max-tokens", "3", "--temperature", "0", "--provider", "cpu"
BUNDLE = DATA / "bundle-v2-vision"


def test_help_has_examples_and_the_version_is_that_of_the_package(user):
    assert "deltaport run Qwen/" in user()
    assert user("--version") == f"deltaport {metadata.version('deltaport')}\n"
    assert re.search(r"usage: deltaport run.*MODEL\s+a stored name", user("run", "--help"), re.DOTALL)


def test_a_checkpoint_on_the_hub_is_built_once_and_then_needs_neither_network_nor_extra(user, hub, random_checkpoint):
    hub.add("owner/model", random_checkpoint)
    hub.repositories["owner/model"]["README.md"] = b"---\nlicense: apache-2.0\n---\n"
    assert 'pip install ".[build]"' in user("run", "owner/model", *ASK, fails=True)
    hub.mishaps = ["drop"]
    first = user("run", "owner/model", *ASK, builds=True)
    assert re.search(r"Downloading 0\.\d MB for model\. Building it then takes about.*KL divergence", first, re.DOTALL)
    assert (len(hub.sent), hub.sent[-1] > 0) == (2, True)
    assert re.search(r"owner/model +\d\.\d MB +0\.\d{4} +text\n", user("list"))

    user("push", "model", "me/shared")
    card = ModelCard(hub.repositories["me/shared"]["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("owner/model", "apache-2.0")
    assert re.search(r"deltaport run me/shared.*KL divergence from the float model \| 0\.\d{4}", card.text, re.DOTALL)
    hub.repositories.clear()
    assert user("run", "OWNER/Model", *ASK).partition("\n")[0] == first.partition("\n")[0]


def test_a_pushed_bundle_runs_by_name_without_the_extra_although_the_connection_drops(user, hub):
    folder = user.keep(BUNDLE, "mine")
    (folder / "my chat.json").write_text("private")
    assert "--license" in user("push", "mine", "me/model", fails=True)
    user("push", "mine", "me/model", "--license", "mit")
    assert set(hub.repositories["me/model"]) == {"README.md", *(file.name for file in BUNDLE.iterdir())}
    hub.mishaps = ["drop", "drop"]
    assert user("run", "me/model", *ASK).partition("\n")[0] == user("run", "mine", *ASK).partition("\n")[0]
    assert 0 == hub.sent[0] < hub.sent[1] < hub.sent[2]
    assert {file.name for file in (user.store / "me--model").iterdir()} == {file.name for file in BUNDLE.iterdir()}


def test_a_push_neither_overwrites_a_checkpoint_nor_publishes_what_was_to_be_private(user, hub):
    hub.repositories |= {"me/checkpoint": {"config.json": b"{}"}, "me/public": {}}
    assert "other files" in user("push", BUNDLE, "me/checkpoint", "--license", "mit", fails=True)
    assert "is public" in user("push", BUNDLE, "me/public", "--license", "mit", "--private", fails=True)
    user("push", BUNDLE, "me/new", "--license", "mit", "--private")
    assert (hub.repositories["me/public"], len(hub.repositories["me/checkpoint"]), hub.private) == ({}, 1, {"me/new"})


def test_a_damaged_download_is_never_stored(user, hub):
    hub.add("me/model", BUNDLE)
    hub.mishaps = ["spoil"]
    assert "arrived damaged" in user("run", "me/model", *ASK, fails=True)
    assert "me/model" not in user("list")
    assert "tokens at" in user("run", "me/model", *ASK)


def test_a_command_waits_for_another_and_takes_over_where_that_was_killed(user, hub):
    hub.add("me/model", BUNDLE)
    hub.mishaps = ["stall"]
    with user.start("run", "me/model", *ASK) as first:
        assert hub.stalled.wait(120)
        waiting = [user.start("run", "me/model", *ASK) for _ in range(2)]
        assert all("Waiting" in each.stderr.readline() for each in waiting)
        assert "me/model" not in user("list")
        first.kill()
    assert ["tokens at" in each.communicate()[1] for each in waiting] == [True, True]
    assert (len(hub.sent), hub.sent[-1] > 0) == (2, True)
    assert Bundle.open(user.store / "me--model", fresh=True).manifest.vision


def test_a_build_is_stored_under_its_name_for_the_other_commands(user, random_checkpoint):
    options = "--quant", "rtn", "--no-check", "--name", "helper"
    assert "deltaport run helper" in user("build", random_checkpoint, *options, builds=True)
    assert "Bundle: helper" in user("doctor", "helper", "--provider", "cpu")
    assert "Prefill" in user("bench", "helper", "--provider", "cpu", "--prompt", "8", "--depths", "1", "--tokens", "2")
    assert "`deltaport list`" in user("bench", "other", fails=True)


def test_importing_works_beside_a_users_scripts_and_names_one_that_came_first(user):
    user.keep(BUNDLE, "mine")
    user.environment["PYTHONPATH"] = str(Path(__file__).parents[2])

    def run(code):
        return subprocess.run([sys.executable, "-c", code], cwd=user.folder, env=user.environment, capture_output=True)

    assert run("import deltaport; print(deltaport.load('mine', 'cpu').can_see)").stdout.strip() == b"True"
    (user.folder / "runtime.py").write_text("")
    assert b"runtime.py has taken" in run("import runtime, deltaport").stderr


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAPORT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["..", "../outside", "a/../../outside", "/", "", ".", "outside", "a.partial", "C:\\x"])
def test_remove_touches_only_the_store(home, tmp_path, name):
    outside, kept = shutil.copytree(BUNDLE, tmp_path / "outside"), shutil.copytree(BUNDLE, store.folder("a"))
    for given in (name, str(outside)):
        with pytest.raises(DeltaportError):
            store.remove(given)
    assert (outside.exists(), kept.exists()) == (True, True)


@pytest.mark.skipif(sys.platform == "win32", reason="a link needs a privilege")
def test_remove_takes_unfinished_work_along_and_of_a_link_only_the_link(home, tmp_path):
    outside = shutil.copytree(BUNDLE, tmp_path / "outside")
    store.folder("me/a", "downloads").mkdir(parents=True)
    store.folder("me/a").with_name("me--a.partial").mkdir(parents=True)
    store.folder("me/a").symlink_to(outside)
    assert store.remove("a") == "me/a"
    assert (list((tmp_path / "home").glob("[mdt]*/*")), bool(Bundle.open(outside))) == ([], True)


def test_a_short_name_must_be_clear(home):
    for name in ("one/model", "two/model"):
        shutil.copytree(BUNDLE, store.folder(name))
    with pytest.raises(DeltaportError, match="one/model or two/model"):
        finder.obtain("model")


def test_a_whole_stored_name_comes_before_a_checkpoint_here_and_a_short_one_after(home, random_checkpoint):
    for name in ("mine", "owner/model"):
        shutil.copytree(BUNDLE, store.folder(name))
        shutil.copytree(random_checkpoint, name.rpartition("/")[2])
    assert finder.locate("mine") == store.folder("mine")
    for folder in ("./mine", "model"):
        with pytest.raises(DeltaportError, match="neither"):
            finder.locate(folder)


def test_a_checkpoint_in_a_folder_is_built_again_only_when_it_changes(home, random_checkpoint, tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(
        finder, "_add", lambda _, name, from_hub: built.append(shutil.copytree(BUNDLE, store.folder(name)))
    )
    folder = shutil.copytree(random_checkpoint, tmp_path / "my model (2)")
    assert finder.obtain(str(folder)) == finder.obtain("my model (2)/config.json") == built[0]
    (folder / "model.safetensors").write_bytes(b"trained on")
    assert (finder.obtain(str(folder)), built[1].name[:-9]) == (built[1], "my-model-2")
