"""Who may call the server."""

import socket

import anthropic
import pytest

from runtime import DeltaportError
from runtime.serve import listen
from runtime.server.access import Access
from tests.runtime.scripted import scripted_model, serving
from tests.runtime.server.wire import BODIES, MESSAGES, anthropic_client, call, send

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def url():
    with serving(scripted_model(), Access(origins=("http://localhost:3000",))) as url:
        yield url


@pytest.fixture(scope="module")
def locked_url():
    with serving(scripted_model(), Access(api_key="secret", origins=("*",))) as url:
        yield url


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "example.test"}, 403),
        ({"Host": "host.docker.internal", **KEY}, 403),
        ({"Host": "localhost.example.test"}, 403),
        ({"Host": "example.test", "Origin": "http://example.test"}, 403),
        ({"Origin": "http://localhost:3001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_refuses_foreign_hosts_and_origins(url, headers, status):
    assert call(url, headers=headers)[0] == status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Authorization": "Basic secret"}, 401),
        ({"x-api-key": "wrong"}, 401),
        ({"Host": "host.docker.internal", "Origin": "https://example.test"}, 401),
        ({"Host": "host.docker.internal", **KEY}, 200),
        ({"Origin": "https://example.test", **KEY}, 200),
        ({"x-api-key": "secret", "Authorization": "Bearer other"}, 200),
    ],
)
def test_a_key_takes_the_place_of_the_host_check(locked_url, headers, status):
    assert call(locked_url, headers=headers)[0] == status


def test_a_key_does_not_let_in_every_page():
    with serving(scripted_model(), Access("0.0.0.0", "secret")) as url:  # It still listens on loopback only.
        assert call(url, headers={"Origin": "https://example.test", **KEY})[0] == 403


def test_anthropics_client_sends_the_key_in_its_own_way(locked_url):
    assert anthropic_client(locked_url, "secret").messages.create(model="any", **BODIES[MESSAGES]).content
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(locked_url, "wrong").models.list()


def test_health_needs_no_key(locked_url):
    assert call(locked_url, b"", path="/health", method="GET") == (200, {"status": "ok"})
    assert call(locked_url, b"", path="/v1/models", method="GET")[0] == 401


@pytest.mark.parametrize(("server", "allowed"), [("url", "http://localhost:3000"), ("locked_url", "*")])
def test_an_allowed_page_passes_the_browsers_preflight(request, server, allowed):
    headers = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    with send(request.getfixturevalue(server), b"", headers, method="OPTIONS") as connection:
        assert connection.getresponse().headers["Access-Control-Allow-Origin"] == allowed


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"host": "0.0.0.0"}, "other machines .* DELTAPORT_API_KEY"),
        ({"origins": ("*",)}, "every web page .* DELTAPORT_API_KEY"),
        ({"origins": ("localhost:3000",)}, "such as http://localhost:3000"),
        ({"origins": ("https://*.example.test",), "api_key": "secret"}, "such as"),
        ({"origins": ("https://example.test/chat",)}, "such as"),
    ],
)
def test_settings_that_are_unsafe_or_could_never_match_are_refused_at_the_start(settings, reason):
    with pytest.raises(DeltaportError, match=reason):
        Access(**settings)


def test_a_busy_port_gets_a_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(DeltaportError, match="--port"):
        listen(*taken.getsockname())
