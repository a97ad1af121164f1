"""A bundle of each format, a random two-layer hybrid, which every later version must open. Never rebuild them."""

import json
import shutil

import jsonschema
import pytest

from runtime import Conversation, DeltaportError, Model
from runtime.engine import sequence
from runtime.engine.tower import Tower
from runtime.generation.sampling import Sampling
from tests.constraints import HI, model_with
from tests.gpus import DATA, need_gpu
from tests.programs import Oracle, open_program, self_test_error
from tests.schemas import formatted, pattern

PROGRAMS = [(1, "dml"), (1, "dml-plain"), (1, "cpu-fused"), (1, "cpu"), (1, "cpu-plain")]
PROGRAMS += [(2, name) for _, name in PROGRAMS] + [(2, "webgpu-fused"), (2, "webgpu")]
PROGRAMS += [("2-sealed", name) for name in ("webgpu-fused", "webgpu", "webgpu-plain", "cpu")]
"""The first sample of format 2 lacks what is optional: the manifest's own digest, and the port `seen`."""
PROGRAMS += [(version, name) for version in ("2-anchors", "2-fine") for name in ("dml", "webgpu", "cpu")]
PROGRAMS += [("2-deep", "webgpu"), ("2-packed", "dml"), ("2-packed", "webgpu")]


@pytest.fixture(params=[1, 2])
def folder(request, tmp_path):
    return shutil.copytree(DATA / f"bundle-v{request.param}", tmp_path / "a copy")


@pytest.mark.parametrize("on_its_provider", [False, True], ids=["on the CPU", "on its provider"])
@pytest.mark.parametrize(("version", "program"), PROGRAMS)
def test_each_program_gives_the_logits_of_its_build(version, program, on_its_provider, request):
    provider = program.partition("-")[0]
    if on_its_provider and provider != "cpu":
        need_gpu(provider, request.config)
    options = {"provider": provider if on_its_provider else "cpu", "fast": True}
    assert self_test_error(DATA / f"bundle-v{version}", program, **options) < 0.05


@pytest.mark.parametrize(("program", "provider"), [("dml", "cpu"), ("webgpu", "cpu"), ("webgpu", "webgpu")])
def test_the_graphs_that_move_states_and_write_numbers_stay_right(program, provider, request):
    """This sample has only narrow graphs, and its matrices in slabs."""
    if provider != "cpu":
        need_gpu(provider, request.config)
    assert self_test_error(DATA / "bundle-v2-lean", program, provider=provider, fast=True) < 0.05


@pytest.mark.parametrize(("program", "provider"), [("dml", "cpu"), ("dml", "dml"), ("webgpu", "webgpu")])
@pytest.mark.parametrize("version", ["fine", "resize"])
def test_caches_grow_with_and_without_the_graph_that_copies_them(version, program, provider, request, monkeypatch):
    monkeypatch.setattr(sequence, "FIRST_CAPACITY", 16)
    if provider != "cpu":
        need_gpu(provider, request.config)
    assert self_test_error(DATA / f"bundle-v2-{version}", program, widths=[16], provider=provider) < 0.05


@pytest.mark.parametrize("provider", ["cpu", "webgpu"])
@pytest.mark.parametrize("version", ["lean", "sieve"])
def test_a_schema_holds_with_and_without_the_graph_that_applies_it(version, provider, request):
    if provider != "cpu":
        need_gpu(provider, request.config)
    folder, schema = DATA / f"bundle-v2-{version}", pattern("^[0-9]{20}$")
    model = model_with(folder, open_program(folder, "webgpu", 128, provider=provider, fast=True))
    jsonschema.validate(json.loads(model.chat(HI, response_format=formatted(schema), top_k=5).read().content), schema)
    assert self_test_error(folder, "webgpu", widths=[1, 16], provider=provider, fast=True) < 0.05


@pytest.mark.parametrize(("program", "provider"), [("dml", "cpu"), ("dml", "dml"), ("webgpu", "webgpu")])
def test_the_vision_tower_and_the_leaves_stay_right(program, provider, request):
    if provider != "cpu":
        need_gpu(provider, request.config)
    runner = open_program(folder := DATA / "bundle-v2-vision", program, 16, provider=provider).runner
    assert Tower(runner.device, runner.program).error() < 0.05
    assert self_test_error(folder, program, widths=[1, 16], provider=provider) < 0.05


@pytest.mark.parametrize("program", ["cpu-fused", "cpu", "dml"])
def test_format_1_takes_guesses_back(program):
    decoder = open_program(DATA / "bundle-v1", program, provider="cpu")
    expected = list(decoder.generate([1, 2, 3], Sampling(0), 20))
    decoder.speculator = Oracle(expected)
    generation = decoder.generate([1, 2, 3], Sampling(0), 20)
    assert (list(generation), generation.guessed > 3) == (expected, True)


def test_format_1_has_no_webgpu_and_says_so():
    with pytest.raises(DeltaportError, match="cannot use WebGPU"):
        Model.load(DATA / "bundle-v1", "webgpu")


def test_a_state_that_was_saved_with_format_1_resumes():
    chat = Conversation(Model.load(DATA / "bundle-v1", "cpu"), max_tokens=2, temperature=1)
    assert chat.load(DATA / "chat-with-state-v1.json")
    with chat.ask("Again") as reply:
        reply.read()
    assert reply.reused > 20


def test_a_state_that_was_saved_with_its_cuts_resumes_a_greedy_chat():
    chat = Conversation(Model.load(DATA / "bundle-v2-sealed", "cpu"), max_tokens=2, temperature=0)
    resumed = chat.load(DATA / "chat-with-cuts-v1.json")
    with chat.ask("Again") as reply:
        reply.read()
    fused = bool(chat.model.decoder.runner.program.onnxruntime)  # the program that saved it
    assert (chat.messages[0].content, resumed, reply.reused > 20) == ("Hello there", fused, fused)


def test_it_chats_from_a_read_only_folder_and_writes_nothing_there(folder):
    files = sorted(folder.iterdir())
    for path in (*files, folder):
        path.chmod(0o555)
    reply = Model.load(folder, "cpu").chat([{"role": "user", "content": "Hi"}], 5, temperature=1, seed=0)
    reply.read()
    folder.chmod(0o755)
    assert (len(reply.tokens), sorted(folder.iterdir())) == (5, files)


def test_a_program_for_an_unknown_provider_is_skipped(random_bundle, tmp_path):
    folder = shutil.copytree(random_bundle, tmp_path / "later")
    fields = json.loads((folder / "manifest.json").read_bytes())
    known = list(fields["programs"])
    fields["programs"] = {"npu": {"provider": "npu", "tiles": 4, "ports": {"x": {"kind": "new"}}}} | fields["programs"]
    (folder / "manifest.json").write_text(json.dumps(fields))
    assert list(Model.load(folder, "cpu").bundle.manifest.programs) == known
