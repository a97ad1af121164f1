"""Who may talk to the server."""

import ipaddress
import re
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from runtime.errors import DeltaportError
from runtime.server.errors import ApiError

ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#\s]+")


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"
    """The address that the server listens on."""
    api_key: str | None = None
    origins: tuple[str, ...] = ()
    """The web pages that may call it."""

    def __post_init__(self) -> None:
        set_key = "so set DELTAPORT_API_KEY or --api-key"
        if not self.api_key and not is_loopback(self.host):
            raise DeltaportError(f"other machines can reach {self.host!r}, {set_key}")
        if not self.api_key and ANY_ORIGIN in self.origins:
            raise DeltaportError(f"--allow-origin '*' lets every web page that you visit call the server, {set_key}")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise DeltaportError(f"--allow-origin takes an origin such as http://localhost:3000, not {origin!r}")

    def check_sender(self, headers: Headers) -> None:
        """Any web page can make a browser call localhost, also under a name of its own. But it cannot know a key."""
        if not self.api_key and not is_loopback(_host_name(headers.get("host", ""))):
            message = "the Host header must be localhost or 127.0.0.1. For other names, start the server with a key"
            raise ApiError(403, message, "foreign_host")
        origin = headers.get("origin")
        if ANY_ORIGIN not in self.origins and origin not in (None, f"http://{headers.get('host')}", *self.origins):
            raise ApiError(403, f"the page at {origin} may not call this server. See --allow-origin", "foreign_origin")

    def check_key(self, headers: Headers) -> None:
        if not self.api_key:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in given):
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")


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
