"""Who may call the server, and how it holds up when clients crowd it or leave."""

import gc
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from runtime import DeltaportError, Model
from runtime.reply import Reply
from runtime.serve import listen
from runtime.server.access import Access
from tests.runtime.scripted import PATIENCE, scripted_model, serving, user


def send(url, body=None, headers=None, path="/chat/completions", method="POST"):
    """Sends a request and leaves the connection open. A dictionary adds to a valid body."""
    if body is None or isinstance(body, dict):
        body = json.dumps({"messages": [user("Hi")]} | (body or {}))
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    connection.request(method, f"/v1{path}", body, headers or {})
    return closing(connection)


def call(*arguments, **options):
    with send(*arguments, **options) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.fixture(scope="module")
def url():
    with serving(scripted_model(), Access(origins=("http://localhost:3000",)), max_body=1000) as url:
        yield url


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Host": "example.test", "Origin": "http://example.test"}, 403),
        ({"Origin": "http://localhost:3001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_refuses_foreign_hosts_and_origins(url, headers, status):
    assert call(url, headers=headers)[0] == status


def test_an_allowed_page_passes_the_browsers_preflight(url):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    with send(url, b"", headers, method="OPTIONS") as connection:
        assert connection.getresponse().headers["Access-Control-Allow-Origin"] == "http://localhost:3000"


def test_any_address_but_loopback_needs_a_key():
    with pytest.raises(DeltaportError, match="DELTAPORT_API_KEY"):
        Access("0.0.0.0")
    with serving(scripted_model(), Access("0.0.0.0", "secret")) as url:  # It still listens on loopback only.
        for key, status in (("", 401), ("Bearer wrong", 401), ("Bearer é", 401), ("Bearer secret", 200)):
            assert call(url, headers={"Authorization": key, "Host": "my-laptop"})[0] == status


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"body": b"{"}, 400),
        ({"body": b"[]"}, 400),
        ({"body": b"[" * 900}, 400),
        ({"body": b'{"prompt": "\xe9"}', "path": "/completions"}, 400),
        ({"body": b'{"prompt": "\\ud83d"}', "path": "/completions"}, 400),
        ({"body": b'{"prompt": ""}', "path": "/completions"}, 400),
        ({"body": b'{"prompt": ["a", "b"]}', "path": "/completions"}, 400),
        ({"body": b'{"prompt": "a", "logprobs": 0}', "path": "/completions"}, 400),
        ({"body": b"", "headers": {"Content-Length": "1001"}}, 413),
        ({"body": b"3e9\r\n" + b" " * 1001 + b"\r\n", "headers": {"Transfer-Encoding": "chunked"}}, 413),
        ({"path": "/embeddings"}, 404),
        ({"method": "GET"}, 405),
    ],
)
def test_errors_have_openais_shape(url, options, status):
    got, body = call(url, **options)
    assert (got, body["error"].keys()) == (status, {"message", "type", "param", "code"})


def test_a_busy_port_gets_a_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(DeltaportError, match="--port"):
        listen(*taken.getsockname())


class Gate:
    """A script that holds the model in the middle of a reply until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, prompt):
        yield "Wait"
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        yield " for it."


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
        assert call(url, b"", path="/models", method="GET")[0] == 200
        gate.opened.set()
        assert [result.result()[0] for result in results] == [200] * 3


def test_eight_clients_get_their_own_replies_while_some_leave(make_bundle, random_checkpoint):
    model = Model.load(make_bundle(random_checkpoint, "none"), "cpu", 256)  # in float, guesses tip no near ties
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
        gc.collect()
        alive = [item for item in gc.get_objects() if type(item) is Reply and item._tokenizer is model.tokenizer]
        assert len(alive) <= 2
