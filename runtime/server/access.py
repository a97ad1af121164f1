"""Who may talk to the server."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.errors import DeltaportError
from runtime.server.errors import ApiError


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    """The address that the server listens on."""
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    """The web pages that may call it."""

    def __post_init__(self) -> None:
        if not self.api_key and not is_loopback(self.host):
            raise DeltaportError(f"other machines can reach {self.host!r}, so set DELTAPORT_API_KEY or --api-key")

    def check_sender(self, headers: Headers) -> None:
        """Any web page can make a browser call localhost, also under a name of its own that it points there."""
        if is_loopback(self.host) and not is_loopback(_host_name(headers.get("host", ""))):
            raise ApiError(403, "the Host header must name this machine, as localhost or 127.0.0.1", "foreign_host")
        if (origin := headers.get("origin")) not in (None, f"http://{headers.get('host')}", *self.origins):
            raise ApiError(403, f"the page at {origin} may not call this server. See --allow-origin", "foreign_origin")

    def check_key(self, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key.encode("latin-1") if scheme.lower() == "bearer" else b""
        if self.api_key and not secrets.compare_digest(given, self.api_key.encode()):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")


@dataclass(frozen=True)
class Guard:
    """Middleware that turns requests away before their body is read."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            try:
                self.access.check_sender(headers := Headers(scope=scope))
                self.access.check_key(headers)
            except ApiError as error:
                app = error.response
        await app(scope, receive, send)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _host_name(header: str) -> str:
    try:
        return "" if "@" in header else urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
