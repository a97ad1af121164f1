import io
import os
import subprocess
import sys
from threading import Timer

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from runtime import Model, chat
from runtime.errors import run_command
from runtime.terminal.console import read_entries
from runtime.text.saved import SavedChat
from tests.runtime.scripted import PATIENCE, scripted_model
from tests.sights import noise


@pytest.fixture
def run(monkeypatch):
    """Runs the command on pipes with a Windows code page, and returns its output, its notes and its exit status."""

    def run(model, typed="", *options):
        typed = typed.encode() if isinstance(typed, str) else typed
        streams = [io.TextIOWrapper(io.BytesIO(data), "cp1252", newline="\n") for data in (typed, b"", b"")]
        with monkeypatch.context() as patch:
            for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
                patch.setattr(sys, name, stream)
            patch.setattr(sys, "argv", ["chat", "bundle", *options])
            patch.setattr(chat, "load_model", lambda _: model)
            try:
                status = run_command(chat.main)
            except SystemExit as end:
                status = end.code
        for stream in streams[1:]:
            stream.flush()
        return *(stream.buffer.getvalue().decode() for stream in streams[1:]), status

    return run


def test_a_pipe_gets_only_the_answers_in_utf8(run):
    model = scripted_model("Hm.</think>வணக்கம் 😀")
    out, notes, status = run(model, "\ufeffதமிழ்\r\n\r\nMore\r\n", "--think")
    assert (out, status) == ("வணக்கம் 😀\n" * 2, None)
    assert model.decoder.prompts[0].startswith("<|im_start|>user\nதமிழ்<|im_end|>")
    for expected in ("scripted on the CPU", "Thinking: Hm.\n", "tok/s", "prompt tokens reused"):
        assert expected in notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_input_is_read_in_any_encoding_of_unicode(run, encoding):
    model, typed = scripted_model(template=None), "Café ਊ\r\n😀".encode(encoding)
    run(model, typed)
    run(model, typed, "--prompt", "-")
    assert model.decoder.prompts == ["Café ਊ", "😀", "Café ਊ\n😀"]


@pytest.mark.parametrize("options", [[], ["--prompt", "-"]])
def test_input_in_a_code_page_is_refused_and_not_garbled(run, options):
    out, _, status = run(scripted_model(), "Café\n".encode("cp1252"), *options)
    assert (out, status) == ("", "error: the input is not Unicode text. Save it, or pipe it, as UTF-8")


def test_commands_shape_the_next_prompt(run, tmp_path):
    model, file = scripted_model(), tmp_path / "my chat.json"
    entries = ["/system Be brief.", "One", f'/save "{file}"', "/clear", "/system off", "/think", "//two"]
    _, _, status = run(model, "\n".join([*entries, f"/load {file}", "/retry", "/exit", "Never"]))
    first, second, retried = model.decoder.prompts
    assert status is None
    assert first == retried
    assert first.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nOne")
    assert second == "<|im_start|>user\n/two<|im_end|>\n<|im_start|>assistant\n<think>\n"


def test_think_takes_a_budget(run):
    model = scripted_model("abcdef")
    out, notes, _ = run(model, "/think 2\nOne")
    assert "Thinking: ab\n" in notes
    assert out == "abcdef\n"


def test_ctrl_c_stops_the_reply_and_keeps_the_chat(run):
    def script(prompt):
        yield "Once upon"
        if "Two" not in prompt:
            raise KeyboardInterrupt

    model = scripted_model(script)
    _, notes, status = run(model, "One\nTwo")
    assert status is None
    assert "stopped]" in notes
    assert "assistant\nOnce upon<|im_end|>" in model.decoder.prompts[1]


@pytest.mark.parametrize("entry", ["/nope", "/retry", "/save", "/load missing.json", "/think much", "x" * 300])
def test_a_bad_entry_gets_one_line_and_the_chat_goes_on(run, entry):
    out, notes, status = run(scripted_model(context=200), f"{entry}\nOne")
    assert (out, notes.count("error: "), status) == ("Hi.\n", 1, 1)


def test_dropped_turns_are_announced(run):
    out, notes, _ = run(scripted_model(context=200), "A question\n" * 8)
    assert out == "Hi.\n" * 8
    assert "The context was full, so the oldest" in notes


def test_a_base_model_continues_each_entry_alone(run):
    model = scripted_model("x" * 300, template=None)
    out, notes, _ = run(model, "One\nTwo")
    assert (model.decoder.prompts, out) == (["One", "Two"], ("x" * chat.BASE_MODEL_TOKENS + "\n") * 2)
    assert "no chat template" in notes


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--prompt", " "], "empty"), (["--prompt", "x" * 5000], "context of 4,096"), (["--top-p", "2"], "top")],
    ids=["empty", "long", "range"],
)
def test_bad_options_end_with_one_line(run, options, cause):
    out, _, status = run(scripted_model(), "", *options)
    assert out == ""
    assert status.startswith("error: ")
    assert cause in status


def test_the_editor_takes_several_lines_and_survives_ctrl_c(monkeypatch):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with create_pipe_input() as keys, create_app_session(keys, DummyOutput()):
        keys.send_text("dropped\x03one\ntwo\x1b\rthree\rworld\x01hello \r\x04")
        assert list(read_entries([])) == ["one\ntwo\nthree", "hello world"]


def test_the_trained_model_resumes_a_saved_chat_in_a_new_process(tiny_bundle, tmp_path):
    def command(*options, typed=""):
        arguments = [sys.executable, "-m", "runtime.chat", tiny_bundle, "--provider", "cpu", "--temperature", "0"]
        settings = {"encoding": "utf-8", "env": os.environ | {"PYTHONIOENCODING": "cp1252"}, "timeout": PATIENCE}
        return subprocess.run([*arguments, *options], input=typed, capture_output=True, check=True, **settings)

    file = tmp_path / "chat.json"
    assert command(typed=f"My code is 48213.\n/save {file}\n").stdout == "I will remember that.\n"
    resumed = command("--load", file, "--prompt", "What is my code?")
    assert resumed.stdout == "Your code is 48213.\n"
    assert " 0 of " not in resumed.stderr


def test_pictures_come_from_an_option_and_from_a_command(run, seeing_bundle, tmp_path):
    noise(16, 16).save(photo := tmp_path / "my photo.png")
    typed = (
        f'One\n/image "{photo}"\n/image {tmp_path / "none.png"}\n/retry\nTwo\nThree\n/save {tmp_path / "chat.json"}\n'
    )
    _, notes, status = run(Model.load(seeing_bundle, "cpu", 512), typed, "--image", str(photo), "--max-tokens", "2")
    questions = SavedChat.read(tmp_path / "chat.json").messages[::2]
    assert [len(each.pictures or ()) for each in questions] == [1, 1, 0]
    assert (status, "cannot read the picture" in notes) == (1, True)
    assert "no vision tower" in run(scripted_model(), "", "--image", str(photo))[2]


def test_sampling_changes_in_mid_chat_and_a_bad_value_changes_nothing(run):
    model = scripted_model(sampling={"temperature": 0.6})
    typed = (
        "/set temperature 0.2\n/set top-k 5\nA\n/set top_p 7\n/set seed x\n/set heat 1\n/set temperature default\nB\n"
    )
    _, notes, _ = run(model, typed)
    assert [(each.temperature, each.top_k, each.top_p) for each in model.decoder.samplings] == [
        (0.2, 5, 1),
        (0.6, 5, 1),
    ]
    assert notes.count("error:") == 3


def test_entries_are_recalled_in_a_later_chat(monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    file = tmp_path / "new" / "history"

    def entered(*keys):
        with create_pipe_input() as pipe, create_app_session(pipe, DummyOutput()):
            typist = [Timer(0.5 * (1 + index), pipe.send_text, [key]) for index, key in enumerate(keys)]
            for timer in typist:
                timer.start()
            return next(read_entries([], file))

    assert entered("Größe?\r") == entered("\x1b[A", "\r") == "Größe?"
    assert sys.platform == "win32" or file.stat().st_mode & 0o077 == 0
