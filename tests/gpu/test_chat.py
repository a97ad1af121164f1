"""State reuse, the terminal chat and the server on a GPU. A software GPU is slow, so every reply is short."""

import json
import subprocess
import sys
from urllib.request import Request, urlopen

import pytest

from runtime import Conversation, Model
from runtime.providers.table import PROVIDERS
from tests.checkpoints import mean_kl
from tests.runtime.scripted import serving, user

SHORT = {"max_tokens": 3, "temperature": 1, "seed": 0}  # The likeliest token of a random model is often a stop token.


@pytest.fixture(scope="module")
def model(random_bundle, provider):
    return Model.load(random_bundle, provider, 256)


def say(chat, text):
    """The reused tokens, and the logits of the reply's first. Sampled ones would differ at any near tie."""
    chat.options["max_tokens"] = 1
    with chat.ask(text) as reply:
        reply.read()
    return reply.reused, chat.model.decoder.runner.latest.scores().fetch().copy()


def test_reused_and_saved_states_give_the_logits_of_a_cold_start(model, tmp_path):
    chat = Conversation(model, "Be brief.", **SHORT)
    with chat.ask("One") as interrupted:
        next(interrupted, None)
    chat.save(tmp_path / "chat.json")
    warm, retried = say(chat, "Two"), say(chat, None)

    model.decoder.prefixes.clear()
    cold = say(chat, None)
    model.decoder.prefixes.clear()
    assert chat.load(tmp_path / "chat.json")
    resumed = say(chat, "Two")

    assert max(mean_kl(cold[1], logits) for _, logits in (warm, retried, resumed)) < 2e-4
    assert cold[0] == 0 < warm[0] == resumed[0] < retried[0]


def test_the_server_answers_from_its_own_thread(model):
    for _ in range(2):  # the second resumes, as the server's will
        expected = model.chat([user("Hi")], **SHORT).read().content
    body = json.dumps({"messages": [user("Hi")], **SHORT}).encode()
    with serving(model) as url, urlopen(Request(f"{url}/chat/completions", body), timeout=600) as response:
        completion = json.load(response)
    assert completion["choices"][0]["message"]["content"] == expected
    assert completion["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_the_command_holds_a_conversation(provider, tiny_bundle):
    options = ["--provider", provider, "--context", "256", "--temperature", "0"]
    result = subprocess.run(
        [sys.executable, "-m", "runtime.chat", tiny_bundle, *options],
        input="My code is 48213.\nWhat is my code?\n",
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert result.stdout.splitlines() == ["I will remember that.", "Your code is 48213."]
    assert f"on {PROVIDERS[provider].label} (" in result.stderr
