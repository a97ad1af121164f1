"""Pictures in a chat: what is computed again, what is saved, and what is refused."""

import base64
import shutil
from threading import Event

import anthropic
import numpy as np
import openai
import pytest

from runtime import Conversation, DeltaportError, Model
from runtime.bundle import Bundle
from runtime.engine.sight import sound_tower
from runtime.engine.tower import Tower
from runtime.providers.cpu import Cpu
from runtime.providers.device import Wishes
from runtime.text import gallery
from tests.checkpoints import VISION_TOKENS
from tests.gpus import DATA
from tests.runtime.scripted import serving
from tests.sights import noise, saved, showing

FIRST, SECOND = (saved(noise(48, 40, seed)) for seed in range(2))
SHORT = {"max_tokens": 4, "temperature": 0}


@pytest.fixture
def model(seeing_bundle):
    with Model.load(seeing_bundle, "cpu", 512) as model:
        yield model


@pytest.fixture
def encoded(monkeypatch):
    """The pictures that a tower reads, but for the self-test's."""
    views, encode = [], Tower.encode
    monkeypatch.setattr(
        Tower,
        "encode",
        lambda tower, view, *rest: views.extend([view] * bool(view.digest)) or encode(tower, view, *rest),
    )
    return views


def say(chat, *question):
    with chat.ask(*question) as reply:
        reply.read()
    return reply


def answer(model, *parts):
    reply = model.chat([showing(*parts)], **SHORT, logprobs=True)
    reply.read()
    return reply


def test_text_alone_loads_nothing_of_the_tower(model):
    answer(model, "Hi")
    assert not [port for port, *_ in model.decoder.runner.device._weights if "vision" in port.tensor]


def test_a_follow_up_and_a_new_question_read_the_picture_no_second_time(model, encoded):
    chat = Conversation(model, **SHORT)
    first, follow_up = say(chat, "What is it?", [FIRST]), say(chat, "And?")
    assert (first.reused, follow_up.reused >= first.prompt_tokens - 1) == (0, True)
    assert answer(model, FIRST, "Something else").reused > 30
    assert answer(model, "Now the text comes first", FIRST).reused < 30
    assert len(encoded) == 1


def test_two_pictures_of_one_size_share_no_state(model, seeing_bundle):
    first, second = answer(model, FIRST, "?"), answer(model, SECOND, "?")
    assert second.reused < 9
    assert first.logprobs != second.logprobs == answer(Model.load(seeing_bundle, "cpu", 512), SECOND, "?").logprobs


def test_a_text_that_spells_a_pictures_tokens_stays_text(model):
    keys = model.tokenizer.encode_chat([showing("".join(VISION_TOKENS), FIRST, VISION_TOKENS[1])])
    assert [key for key in keys if key >= 259] == [259, 261]


def test_the_cap_scales_a_picture_down(seeing_bundle):
    counts = [
        Model.load(seeing_bundle, "cpu", 512, image_tokens=cap).count_tokens([showing(FIRST)]) for cap in (1, 12, 99)
    ]
    assert np.diff(counts).tolist() == [8, 21]
    with pytest.raises(DeltaportError, match="between 1 and 4,096"):
        Model.load(seeing_bundle, "cpu", image_tokens=5000)


def test_too_many_pictures_are_refused_and_a_conversation_drops_the_oldest(model, monkeypatch):
    with pytest.raises(DeltaportError, match="65 pictures, and the limit is 64"):
        model.chat([showing(*[b"never opened"] * 65)])
    with pytest.raises(DeltaportError, match=r"no room for a reply.*--image-tokens"):
        model.chat([showing(*[FIRST] * 20)])
    monkeypatch.setattr(gallery, "MOST_PICTURES", 1)
    say(chat := Conversation(model, **SHORT), "One", [FIRST])
    say(chat, "Two", [SECOND])
    assert (chat.dropped[0].content, chat.messages[0].content) == ("One", "Two")


def test_a_damaged_picture_leaves_the_chat_as_it_was(model):
    chat = Conversation(model, **SHORT)
    chat.attach(FIRST)
    for refused in (lambda: chat.attach(FIRST[:200]), lambda: say(chat, "?", [FIRST[:200]])):
        with pytest.raises(DeltaportError, match="cut short"):
            refused()
    assert (chat.messages, len(chat.attached)) == ([], 1)


def test_a_reply_can_be_cancelled_within_the_tower(model, monkeypatch):
    answer(model, SECOND)
    cancel, run, roles = Event(), Tower._run, []
    monkeypatch.setattr(
        Tower, "_run", lambda tower, role, *rest: (roles.append(role), cancel.set(), run(tower, role, *rest))
    )
    assert (model.chat([showing(FIRST)], cancel=cancel).read().content, roles) == ("", ["patch", "project", "mix"])


def test_a_saved_chat_keeps_its_picture_and_its_state(model, seeing_bundle, tmp_path, encoded):
    (photo := tmp_path / "photo.png").write_bytes(FIRST)
    say(chat := Conversation(model, **SHORT), "What is it?", [photo])
    chat.save(tmp_path / "chat.json")
    photo.unlink()
    later = Conversation(Model.load(seeing_bundle, "cpu", 512), **SHORT)
    assert (later.load(tmp_path / "chat.json"), later.messages) == (True, chat.messages)
    assert (say(later, "And?").tokens, len(encoded)) == (say(chat, "And?").tokens, 1)


def test_a_saved_chat_opens_no_path(model, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(FIRST)
    message = f'{{"role": "user", "content": "", "pictures": [{{"picture": "{photo.as_posix()}"}}]}}'
    (file := tmp_path / "chat.json").write_text(
        f'{{"format": "deltaport-chat", "version": 2, "messages": [{message}]}}'
    )
    with pytest.raises(DeltaportError, match="must be inline"):
        Conversation(model).load(file)


def test_the_sample_of_version_2_resumes_with_its_picture():
    chat = Conversation(Model.load(DATA / "bundle-v2-vision", "cpu", 256), **SHORT)
    assert chat.load(DATA / "chat-v2.json")
    assert (chat.messages[0].pictures[0].picture.size, say(chat, "Again").reused > 20) == ((24, 16), True)


def test_the_self_test_passes_over_a_wrong_tower_and_refuses_two(seeing_bundle, tmp_path, monkeypatch, caplog):
    bundle = Bundle.open(shutil.copytree(seeing_bundle, tmp_path / "bundle"))
    programs, run, wrong = bundle.manifest.programs, Tower._run, ["cpu"]

    def skipping(tower, role, block, *buffers):
        if not (role == "mix" and any(tower.program is programs[name] for name in wrong)):
            run(tower, role, block, *buffers)

    monkeypatch.setattr(Tower, "_run", skipping)
    tower, error = sound_tower(Cpu(bundle, Wishes()), programs["cpu"], trust=False)
    assert (tower.program is programs["cpu-plain"], error < 0.01, "plainer" in caplog.text) == (True, True, True)
    wrong.append("cpu-plain")
    with pytest.raises(DeltaportError, match="computes wrong embeddings"):
        sound_tower(Cpu(bundle, Wishes()), programs["cpu"], trust=False)


def dialects(url, source):
    """Each sends a picture and a question through its vendor's client, and gives the text and the prompt's length."""
    client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
    claude = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="-", max_retries=0)
    text, inline = {"type": "text", "text": "?"}, source.startswith("data:")

    def chat():
        parts = [{"type": "image_url", "image_url": {"url": source, "detail": "auto"}}, text]
        reply = client.chat.completions.create(model="m", messages=[{"role": "user", "content": parts}], **SHORT)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    def responses():
        parts = [{"type": "input_image", "image_url": source, "detail": "auto"}, text | {"type": "input_text"}]
        turns = [{"role": "user", "content": parts}]
        reply = client.responses.create(model="m", input=turns, max_output_tokens=4, temperature=0)
        return reply.output_text, reply.usage.input_tokens

    def messages():
        data = {"type": "base64", "media_type": "image/png", "data": source.partition(",")[2]}
        parts = [{"type": "image", "source": data if inline else {"type": "url", "url": source}}, text]
        turns = [{"role": "user", "content": parts}]
        reply = claude.messages.create(model="m", messages=turns, max_tokens=4, extra_body={"temperature": 0})
        return "".join(
            block.text for block in reply.content
        ), reply.usage.input_tokens + reply.usage.cache_read_input_tokens

    return chat, responses, messages


def test_each_dialect_takes_a_picture_inline_and_in_no_other_way(model, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(FIRST)
    expected, inline = answer(model, FIRST, "?"), "data:image/png;base64," + base64.b64encode(FIRST).decode()
    with serving(model) as url:
        assert [ask() for ask in dialects(url, inline)] == [(expected.text, expected.prompt_tokens)] * 3
        for source in (str(photo), photo.as_uri(), f"{url}/photo.png", inline[:422]):
            for ask in dialects(url, source):
                with pytest.raises(
                    (openai.BadRequestError, anthropic.BadRequestError), match=r"inline|base64|cut short"
                ):
                    ask()
