"""Builds by name, through the hub's real client and a transport that answers from a folder."""

import hashlib
import json
import shutil
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import _http, httpx

from export.build import build
from export.pipeline.source import Source
from runtime import DeltaportError
from tests.checkpoints import edit_config, edit_tensors

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

NAME, COMMIT = "owner/model", "c0" * 20


class Hub:
    def __init__(self, folder):
        self.folder, self.fetched, self.refusal, self.drops = folder, [], None, False

    def __call__(self, request):
        path = request.url.path
        if self.refusal:
            return httpx.Response(self.refusal[0], headers={"X-Error-Code": self.refusal[1]})
        if "/tree/" in path:
            files = [
                {"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in self.folder.iterdir()
            ]
            return httpx.Response(200, json=files)
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in self.folder.iterdir()]
            return httpx.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings})
        content = (file := self.folder / path.rpartition("/")[2]).read_bytes()
        if request.method == "HEAD":
            etag = hashlib.sha256(content).hexdigest()
            return httpx.Response(
                200, headers={"X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": str(len(content))}
            )
        if span := request.headers.get("range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return httpx.Response(206, content=content[first : last + 1])
        if file.suffix == ".safetensors":
            self.fetched.append(file.name)
            if self.drops:
                raise httpx.RemoteProtocolError("peer closed connection")
        return httpx.Response(200, content=content)


@pytest.fixture
def hub(random_checkpoint, tmp_path, monkeypatch):
    hub = Hub(shutil.copytree(random_checkpoint, tmp_path / "repository"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.chdir(tmp_path)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub)))
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_only_the_weights_that_count_are_fetched_and_only_once(hub, random_bundle):
    shutil.copy(hub.folder / "model.safetensors", hub.folder / "old.safetensors")
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "old.safetensors"}}))
    bundle = build(NAME, quant="rtn", check=False)
    assert bundle.folder.name == "model-rtn"
    assert (bundle.folder / "weights.bin").read_bytes() == (random_bundle / "weights.bin").read_bytes()
    hub.refusal = 404, ""  # as good as no network
    assert Source.open(NAME).definition.checkpoint.downloaded
    assert hub.fetched == ["model.safetensors"]


def test_a_stored_head_is_compared_once_it_has_come(hub):
    edit_config(hub.folder, tie_word_embeddings=True)
    assert not Source.open(NAME).definition.tied


FAULTS = {
    "model_type 'gpt2'": lambda f: edit_config(f, model_type="gpt2"),
    "has no tokenizer.json": lambda f: (f / "tokenizer.json").unlink(),
    "template has an error": lambda f: (f / "chat_template.jinja").write_text("{% if %}"),
    "lacks the tensor": lambda f: edit_tensors(f, {"model.norm.weight": None}),
    "already quantized": lambda f: edit_tensors(f, {"model.norm.weight": torch.ones(64, dtype=torch.int8)}),
    "has shape": lambda f: edit_config(f, intermediate_size=32),
    "only pickled": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
}
WISHES = {
    "No such file.*gone.txt": {"calibration": "gone.txt"},
    "weights alone": {"max_size": "1KB"},
    "repository": {"output": "repository"},
}


@pytest.mark.parametrize("cause", FAULTS | WISHES)
def test_a_refusal_that_needs_no_weights_comes_before_them(hub, cause):
    FAULTS.get(cause, id)(hub.folder)
    with pytest.raises(DeltaportError, match=cause):
        build(NAME, **WISHES.get(cause, {}))
    assert hub.fetched == []


@pytest.mark.filterwarnings("ignore:Not enough free disk")
@pytest.mark.parametrize(("free", "cause"), [(1000, "the build needs"), (400_000, "downloading owner/model needs")])
def test_a_full_disk_is_found_before_the_download(hub, monkeypatch, free, cause):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    with pytest.raises(DeltaportError, match=f"{cause}.*of disk"):
        build(NAME, quant="rtn")
    assert hub.fetched == []


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [((403, "GatedRepo"), "is gated"), ((404, "RepoNotFound"), "spelling"), ((404, ""), "network")],
)
def test_a_refusal_of_the_hub_is_one_line(hub, refusal, cause):
    hub.refusal = refusal
    with pytest.raises(DeltaportError, match=f"{NAME}.*{cause}"):
        Source.open(NAME)


def test_a_download_that_keeps_dropping_ends_in_one_line_and_can_be_repeated(hub):
    hub.drops = True
    with pytest.raises(DeltaportError, match=f"^could not download {NAME}: peer closed connection. The same.*$"):
        Source.open(NAME)
    hub.drops = False
    assert Source.open(NAME).definition.checkpoint.downloaded
