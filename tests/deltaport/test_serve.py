"""A server for the whole store."""

import shutil
import time

import anthropic
import openai
import pytest

from runtime import Model
from runtime.server.models import Shelf
from tests.gpus import DATA
from tests.runtime.scripted import PATIENCE, serving

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


def test_the_command_serves_every_stored_model_and_nothing_else(user, hub):
    for name, sample in {"me/seeing": "bundle-v2-vision", "plain": "bundle-v2-resize"}.items():
        user.keep(DATA / sample, name)
    hub.add("me/remote", DATA / "bundle-v2-vision")
    with user.start("serve", "--port", "0", "--provider", "cpu") as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="-", max_retries=0)
            assert [each.id for each in client.models.list()] == ["me/seeing", "plain"]
            for name in ("plain", "me/seeing"):
                assert client.chat.completions.create(model=name, **HI).model == name
            for name in (
                "me/remote",
                "other",
                "",
                str(DATA / "bundle-v2"),
                "../models/plain",
                str(user.store / "plain"),
            ):
                with pytest.raises(openai.NotFoundError):
                    client.chat.completions.create(model=name, **HI)
        finally:
            server.terminate()
    assert hub.sent == []


@pytest.fixture
def shelf(tmp_path):
    folders = {name: shutil.copytree(DATA / "bundle-v2-resize", tmp_path / name) for name in "ab"}
    loaded = []

    def load(folder):
        assert all(model._decoder is None for model in loaded)
        loaded.append(Model.load(folder, "cpu", 64))
        return loaded[-1]

    return lambda idle: (Shelf(lambda: folders, load, idle, None, 1024), folders, loaded)


def test_one_model_is_in_memory_and_one_that_was_built_again_is_loaded_again(shelf):
    models, folders, loaded = shelf(PATIENCE)
    with serving(models) as url:
        claude = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="-", max_retries=0)
        assert (claude.messages.count_tokens(model="a", messages=HI["messages"]).input_tokens > 2, loaded) == (True, [])
        for name in "aab":
            claude.messages.create(model=name, **HI)
        assert (len(loaded), models.places()) == (2, {"b": "the CPU"})
        shutil.copyfile(folders["a"] / "manifest.json", folders["b"] / "manifest.json")
        claude.messages.create(model="b", **HI)
        assert len(loaded) == 3
        (folders["a"] / "weights.bin").write_bytes(b"")
        with pytest.raises(anthropic.InternalServerError, match="cannot load a"):
            claude.messages.create(model="a", **HI)
        folders.clear()
        assert list(claude.models.list()) == []


def test_an_idle_model_is_unloaded_but_not_one_at_work(shelf):
    models, _, loaded = shelf(0.01)
    for _ in range(2):
        with models.use("a") as model:
            time.sleep(0.05)
            assert model.chat(**HI).read().role == "assistant"
    deadline = time.monotonic() + PATIENCE
    while loaded[-1]._decoder and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (models.places(), loaded[-1]._decoder) == ({}, None)
