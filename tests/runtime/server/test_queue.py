"""How the server holds up when clients crowd it, wait for long or leave."""

import gc
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import islice

import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from runtime import Model
from runtime.reply import Reply
from runtime.server import exchange
from tests.runtime.scripted import PATIENCE, scripted_model, serving, user
from tests.runtime.server.wire import BODIES, CHAT, MESSAGES, RESPONSES, Gate, call, events, send, strictly


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_generation(stream):
    with serving(model := scripted_model(gate := Gate())) as url:
        with send(url, {"stream": stream}):
            assert gate.reached.wait(PATIENCE)
        [generation] = model.decoder.generations
        assert generation.cancel.wait(PATIENCE)
        gate.opened.set()
        assert call(url)[1]["choices"][0]["message"]["content"] == "Wait for it."
    assert generation.finish is None


def test_shutting_down_stops_the_generation():
    with ExitStack() as clients:
        with serving(model := scripted_model(gate := Gate())) as url:
            clients.enter_context(send(url))
            assert gate.reached.wait(PATIENCE)
        assert model.decoder.generations[0].cancel.is_set()
    gate.opened.set()


def test_the_queue_has_a_bound():
    with serving(scripted_model(gate := Gate()), max_waiting=2) as url, ThreadPoolExecutor(4) as pool:
        results = as_completed([pool.submit(call, url) for _ in range(4)], PATIENCE)
        status, body = next(results).result()
        assert (status, body["error"]["code"]) == (429, "queue_full")
        status, body = call(url, path=MESSAGES)
        assert (status, strictly(ErrorResponse, body).error.type) == (429, "rate_limit_error")
        assert call(url, b"", path="/health", method="GET")[0] == 200
        assert call(url, BODIES[MESSAGES], path=f"{MESSAGES}/count_tokens")[0] == 200
        gate.opened.set()
        assert [result.result()[0] for result in results] == [200] * 3


@pytest.mark.parametrize(
    ("path", "kind", "text"),
    [
        (CHAT, ChatCompletionChunk, lambda event: event.choices[0].delta.content),
        (RESPONSES, ResponseStreamEvent, lambda event: getattr(event, "delta", "")),
        (MESSAGES, RawMessageStreamEvent, lambda event: event.type == "content_block_delta" and event.delta.text),
    ],
)
def test_a_stream_is_never_silent_for_long(monkeypatch, path, kind, text):
    monkeypatch.setattr(exchange, "HEARTBEAT", 0.01)
    with serving(scripted_model(gate := Gate())) as url, ExitStack() as clients:

        def listen():
            return events(clients.enter_context(send(url, {"stream": True}, path=path)).getresponse())

        running = listen()
        assert gate.reached.wait(PATIENCE)
        streams = [running, listen()]  # The second is in the queue.
        heard = [list(islice(each, 12)) for each in streams]
        gate.opened.set()
        for before, after in zip(heard, streams, strict=True):
            typed = [strictly(kind, event) for event in (*before, *after) if event != {"type": "ping"}]
            assert "".join(text(event) or "" for event in typed) == "Wait for it."


def test_a_refusal_after_a_long_wait_arrives_in_the_stream(monkeypatch):
    monkeypatch.setattr(exchange, "HEARTBEAT", 0.01)
    with serving(scripted_model(gate := Gate(), context=100)) as url, send(url):
        assert gate.reached.wait(PATIENCE)
        with send(url, {"stream": True, "messages": [user("x" * 100)]}) as connection:
            response = connection.getresponse()
            gate.opened.set()
            assert list(events(response))[-1]["error"]["code"] == "context_length_exceeded"


def test_eight_clients_get_their_own_replies_while_some_leave(make_bundle, random_checkpoint):
    model = Model.load(make_bundle(random_checkpoint, "rtn"), "cpu", 256)
    options = {"max_tokens": 6, "temperature": 0}
    expected = [model.chat([user(f"{number} " * (number + 1))], **options).read().content for number in range(10)]
    assert len(set(expected)) > 5

    def client(seed):
        chance = random.Random(seed)
        number, stream, leave = chance.randrange(10), chance.random() < 0.5, chance.random() < 0.25
        with send(url, {"messages": [user(f"{number} " * (number + 1))], "stream": stream, **options}) as connection:
            if leave:
                if stream:
                    connection.getresponse().close()
                return
            lines = connection.getresponse().read().splitlines()
        if stream:
            chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
            assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected[number]
        else:
            assert json.loads(lines[0])["choices"][0]["message"]["content"] == expected[number]

    with serving(model) as url, ThreadPoolExecutor(8) as pool:
        list(pool.map(client, range(200)))
        assert call(url, options)[0] == 200
        for _ in range(100):  # the server learns only by and by that the last clients have left
            gc.collect()
            if (alive := sum(type(x) is Reply and x._tokenizer is model.tokenizer for x in gc.get_objects())) <= 2:
                break
            time.sleep(0.05)
        assert alive <= 2
