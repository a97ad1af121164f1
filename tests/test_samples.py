import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.scripted import PATIENCE
from tests.sights import noise

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTHONIOENCODING", "utf-8")
    monkeypatch.delenv("DELTAPORT_API_KEY", raising=False)


def sample(name, *arguments, typed=""):
    command = [sys.executable, ROOT / "samples" / name, *arguments]
    return subprocess.check_output(command, input=typed, encoding="utf-8", timeout=PATIENCE)


def test_the_chat_remembers(tiny_bundle):
    printed = sample("chat.py", tiny_bundle, typed="My code is 48213.\nWhat is my code?\n\n")
    assert printed == "> I will remember that.\n> Your code is 48213.\n> "


def test_the_document_is_read_once(random_bundle, tmp_path):
    (document := tmp_path / "notes.txt").write_text("The café opens at nine. " * 20, "utf-8-sig")
    printed = sample("long_document.py", random_bundle, document, "When?", "Where?")
    (first, _), (second, total) = re.findall(r"\[(\d+) of (\d+) tokens reused", printed)
    assert int(first) == 0
    assert int(second) > 0.7 * int(total)


def test_even_a_random_model_gives_a_valid_object(random_bundle):
    printed = sample("structured_output.py", random_bundle, "A fine kettle.")
    assert re.fullmatch(r"Review\(product=.*, mood='\w+', stars=[1-5]\)\n", printed)


def test_the_tool_is_called_through_the_server_command(tiny_bundle):
    command = [sys.executable, "-m", "runtime.serve", tiny_bundle, "--port", "0", "--provider", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            call, answer = sample("tool_calling.py", server.stdout.readline().split()[-1]).splitlines()
        finally:
            server.terminate()
    assert call == 'get_weather({"city": "Paris"}) -> {"celsius": 21}'
    assert answer == "It is 21 degrees in Paris."


def test_the_picture_is_read_once(seeing_bundle, tmp_path):
    noise(160, 120).save(photo := tmp_path / "photo.jpg")
    printed = sample("describe_picture.py", seeing_bundle, photo, "What colour is it?")
    (first, _), (second, _) = re.findall(r"\[(\d+) of (\d+) tokens reused", printed)
    assert (int(first), int(second) > 20 * 15) == (0, True)
