import json
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from runtime import Conversation, DeltaportError, Model
from runtime.text.saved import SavedChat, read_state
from tests.runtime.scripted import scripted_model

VERSION_1 = Path(__file__).parent / "data" / "chat-v1.json"
"""Every later version must open this file. Do not regenerate it."""


def say(chat, text=None):
    with chat.ask(text) as reply:
        reply.read()
    return reply


def contents(messages):
    return [message.content for message in messages]


def test_a_full_context_drops_the_oldest_turns_now_and_then():
    model = scripted_model(context=400)
    chat, sizes = Conversation(model, "Be brief."), []
    for turn in range(30):
        assert say(chat, f"Question {turn}").finish == "stop"
        sizes.append(len(chat.dropped))
    assert contents(chat.dropped + chat.messages) == [text for n in range(30) for text in (f"Question {n}", "Hi.")]
    assert model.decoder.prompts[-1].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n")
    assert 3 <= len(set(sizes)) <= 10


def test_a_retry_makes_room_for_a_reply_that_ran_out_of_context():
    chat = Conversation(scripted_model(lambda prompt: ["x" * (200 if "Long" in prompt else 40)], context=400))
    for _ in range(3):
        say(chat, "Short")
    assert (say(chat, "Long").finish, chat.dropped) == ("context", [])
    assert say(chat).finish == "stop"


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_reply_that_ran_out_of_context_costs_another_history_nothing(tmp_path, by_hand):
    chat = Conversation(scripted_model(lambda prompt: ["x" * (400 if "Long" in prompt else 20)], context=400))
    for _ in range(4):
        say(chat, "Short")
    chat.save(tmp_path / "chat.json")
    earlier = chat.messages
    assert say(chat, "Long").finish == "context"
    if by_hand:
        chat.messages = earlier
    else:
        chat.load(tmp_path / "chat.json")
    say(chat, "Short")
    assert (len(chat.messages), chat.dropped) == (10, [])


def test_a_message_that_cannot_fit_costs_no_history():
    chat = Conversation(scripted_model(context=200))
    say(chat, "One")
    with pytest.raises(DeltaportError, match="context of 200"):
        say(chat, "x" * 200)
    assert (contents(chat.messages), chat.dropped) == (["One", "Hi."], [])


def test_an_interrupted_reply_is_kept_and_can_be_retried():
    chat = Conversation(scripted_model())
    with chat.ask("One") as reply:
        next(reply)
    assert contents(chat.messages) == ["One", "H"]
    say(chat)
    assert contents(chat.messages) == ["One", "Hi."]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_version_1_chat_opens_however_an_editor_saved_it(tmp_path, encoding):
    (file := tmp_path / "மொழி chat.json").write_text(VERSION_1.read_text("utf-8"), encoding, newline="\r\n")
    chat = Conversation(scripted_model())
    assert not chat.load(file)
    assert (chat.system, chat.think, contents(chat.dropped)) == ("Be brief.", False, ["Hello", "Hi."])
    assert contents(chat.messages) == ["My café\u2019s code is 48213. வணக்கம் 😀", "I will remember that."]
    chat.save(file)
    assert SavedChat.read(file) == SavedChat.read(VERSION_1).model_copy(update={"version": 2})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1.read_bytes()[:200], "not valid JSON"),
        ('{"system": "café"}'.encode("cp1252"), "save it as UTF-8"),
        (b'{"format": "deltaport-chat", "version": 3}', "newer deltaport"),
        (b'{"format": "deltaport-chat", "messages": [{"role": "user"}]}', "messages.0.*needs content"),
        (b'{"messages": []}', "not a saved chat"),
    ],
    ids=["cut", "ansi", "newer", "edited", "other"],
)
def test_a_file_that_is_no_saved_chat_is_neither_loaded_nor_overwritten(tmp_path, content, cause):
    (file := tmp_path / "chat.json").write_bytes(content)
    chat = Conversation(scripted_model())
    say(chat, "One")
    for action in (chat.load, chat.save):
        with pytest.raises(DeltaportError, match=cause):
            action(file)
    assert (contents(chat.messages), file.read_bytes()) == (["One", "Hi."], content)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left")

    chat, file = Conversation(scripted_model()), tmp_path / "chat.json"
    chat.save(file)
    say(chat, "One")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        chat.save(file)
    assert SavedChat.read(file).messages == []
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666], ids=oct)
def test_a_saved_chat_and_its_state_keep_the_chats_mode(tmp_path, monkeypatch, mode):
    (file := tmp_path / "chat.json").touch()
    file.chmod(mode)
    while_written = []
    monkeypatch.setattr(os, "fsync", lambda handle: while_written.append(stat.S_IMODE(os.fstat(handle).st_mode)))
    SavedChat(messages=[]).write(file, {"state": np.arange(3)})
    assert [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()] == [mode, mode]
    assert while_written == [0o600, 0o600]


def test_a_state_that_is_damaged_or_pickled_is_not_used(tmp_path):
    file, state = tmp_path / "chat.json", tmp_path / "chat.json.state.npz"
    SavedChat(messages=[]).write(file, {"state": np.arange(1000)})
    assert read_state(file)["state"][-1] == 999
    good = state.read_bytes()
    for damaged in (b"", good[:4000], good[:4000] + b"?" + good[4001:]):
        state.write_bytes(damaged)
        assert read_state(file) == {}
    np.savez(state, state=np.array([{}]))
    assert read_state(file) == {}


@pytest.fixture
def saved(random_bundle, tmp_path):
    """A saved chat, and the reply with which it went on."""
    chat = Conversation(
        Model.load(random_bundle, "cpu", 512, speculate=False), "Be brief.", max_tokens=6, temperature=0
    )
    say(chat, "One")
    say(chat, "Two")
    chat.save(tmp_path / "chat.json")
    return tmp_path / "chat.json", say(chat, "Three")


def resume(bundle, file):
    chat = Conversation(Model.load(bundle, "cpu", 1024, speculate=False), max_tokens=6, temperature=0)
    return chat.load(file), say(chat, "Three")


def test_a_saved_chat_resumes_without_reading_its_history(random_bundle, saved):
    file, expected = saved
    resumed, reply = resume(random_bundle, file)
    assert resumed
    assert reply.tokens == expected.tokens
    assert reply.reused == expected.reused > 0


def test_an_edited_chat_is_not_answered_from_its_old_state(random_bundle, saved):
    file, _ = saved
    fields = json.loads(file.read_bytes())
    fields["messages"][0]["content"] = "Something else"
    for name in ("chat.json", "no-state.json"):
        file.with_name(name).write_text(json.dumps(fields))
    (_, reply), (_, cold) = resume(random_bundle, file), resume(random_bundle, file.with_name("no-state.json"))
    assert reply.tokens == cold.tokens
    assert reply.reused < saved[1].reused


def test_another_bundle_keeps_the_messages_and_recomputes_the_state(tiny_bundle, saved):
    chat = Conversation(Model.load(tiny_bundle, "cpu"), max_tokens=2)
    assert not chat.load(saved[0])
    assert say(chat, "Three").reused == 0
    assert contents(chat.messages[::2]) == ["One", "Two", "Three"]
