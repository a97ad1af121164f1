"""A model that says what a test tells it to, for everything above the level of tokens."""

import socket
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from export.tokenizer import byte_tokenizer
from runtime import DeltaportError, Model
from runtime.bundle import Bundle, ChatSettings, Manifest
from runtime.engine.scores import Scores
from runtime.server.access import Access
from runtime.server.app import Server, create_app
from runtime.text.prompt import Tokenizer

# Like Qwen3.5's, this template opens each reply with a think tag that it leaves out of the history.
TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
{% if message.role == "system" and not loop.first %}{{ raise_exception("A system message comes first.") }}{% endif %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<think>\\n" if enable_thinking else "<think>\\n\\n</think>\\n\\n" }}
{%- endif %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
CALL = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>"
VOCABULARY = 262
PATIENCE = 120
"""Seconds after which a test that would hang fails instead."""


def user(content):
    return {"role": "user", "content": content}


def make_tokenizer(template=TEMPLATE):
    backend = byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return Tokenizer(backend.to_str(), template, {"eos_token": "<|im_end|>"})


class Polled:
    """Lets a test wait for a call's `cancel`, which the caller's own event sets without waking anyone."""

    def __init__(self, cancel):
        self.is_set = cancel.is_set

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while not self.is_set() and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.is_set()


class ScriptedGeneration:
    def __init__(self, tokens, max_tokens, room, cancel):
        self.reused, self.finish, self.cancel, self.closed = 0, None, Polled(cancel), threading.Event()
        self._tokens, self._limits, self._count = tokens, {room: "context", max_tokens: "length"}, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.finish or self.closed.is_set() or self.cancel.is_set():
            raise StopIteration
        self.finish = self._limits.get(self._count)
        if self.finish or (token := next(self._tokens, None)) is None:
            self.finish = self.finish or "stop"
            raise StopIteration
        self._count += 1
        self.scores = Scores(lambda: 10 * np.eye(VOCABULARY, dtype=np.float32)[token], VOCABULARY)
        return token

    def close(self):
        self.closed.set()


class ScriptedDecoder:
    provider, adapter, notes = "cpu", "CPU", ()
    runner = SimpleNamespace(device=SimpleNamespace(close=lambda: None))

    def __init__(self, tokenizer, script, context):
        self.tokenizer, self.script, self.context = tokenizer, script, context
        self.prompts, self.samplings, self.generations = [], [], []

    def generate(self, tokens, sampling, max_tokens, cancel, **_):
        if not 0 < len(tokens) < self.context:
            raise DeltaportError("the prompt is empty or too long")
        self.prompts.append(prompt := self.tokenizer.decode(tokens))
        self.samplings.append(sampling)
        said = (token for text in self.script(prompt) for token in self.tokenizer.encode(text))
        self.generations.append(ScriptedGeneration(said, max_tokens, self.context - len(tokens), cancel))
        return self.generations[-1]

    def export_state(self, tokens):
        return {}


def scripted_model(script="Hi.", template=TEMPLATE, context=4096, **settings):
    """`script` is the text of every reply, or a function from the prompt's text to the reply's parts."""
    manifest = Manifest(
        name="scripted",
        architecture="none",
        files={},
        vocabulary=VOCABULARY,
        max_context=context,
        chat=ChatSettings(**settings),
        tensors={},
        matrices={},
        programs={},
    )
    tokenizer = make_tokenizer(template)
    decoder = ScriptedDecoder(tokenizer, script if callable(script) else lambda _: [script], context)
    return Model(Bundle(Path(), manifest), tokenizer, decoder)


@contextmanager
def serving(model, access=None, **limits):
    """Serves any model on a free loopback port, and yields the base URL."""
    server = Server(create_app(model, access or Access(), **limits))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()
