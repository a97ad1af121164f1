"""The routes, and what stands before them."""

import socket
import time
from dataclasses import dataclass
from functools import partial

import uvicorn
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as Http
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.model import Model
from runtime.server.access import Access
from runtime.server.dialects import COUNTERS, GENERATORS, vendor_of
from runtime.server.dialects.base import Body
from runtime.server.errors import ApiError, as_api_error
from runtime.server.exchange import Exchange
from runtime.server.limits import MAX_BODY, MAX_WAITING, read_body, read_json
from runtime.server.log import Entry, Log
from runtime.server.request import Request
from runtime.server.worker import Worker

HEALTH = "/health"
SIDE_QUEUE = 64
"""Requests that may wait to be parsed, and to be counted. Neither waits for the model, or holds up the event loop."""


def create_app(model: Model, access: Access, max_waiting: int = MAX_WAITING, max_body: int = MAX_BODY) -> ASGIApp:
    parser, counter, generator = Worker("parse", SIDE_QUEUE), Worker("count", SIDE_QUEUE), Worker("model", max_waiting)
    loaded = int(time.time())

    async def read(dialect: type[Body], http: Http) -> tuple[Body, Request]:
        content = await read_body(http, max_body)
        return await parser.run(lambda: dialect.parse(read_json(content)))

    async def generate(dialect: type[Body], http: Http) -> ASGIApp:
        body, request = await read(dialect, http)
        return Exchange(generator, model, request, body.writer(model.name))

    async def count(dialect: type[Body], http: Http) -> Response:
        _, request = await read(dialect, http)
        return JSONResponse(vendor_of(http).count(await counter.run(partial(request.count_tokens, model))))

    async def models(http: Http) -> Response:
        if (name := http.path_params.get("name")) not in (None, model.name):
            raise ApiError(404, f"this server has only the model {model.name}", "model_not_found", "model")
        vendor = vendor_of(http)
        card = vendor.card(model.name, model.context, loaded)
        return JSONResponse(card if name else vendor.cards([card]))

    async def health(http: Http) -> Response:
        return JSONResponse({"status": "ok"})

    routes = [
        *(Route(path, partial(generate, dialect), methods=["POST"]) for path, dialect in GENERATORS.items()),
        *(Route(path, partial(count, dialect), methods=["POST"]) for path, dialect in COUNTERS.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route(HEALTH, health),
    ]
    app: ASGIApp = Guard(Router(routes), access)
    if access.origins:  # A browser's preflight carries no key, so it has to be answered before the guard.
        app = CORSMiddleware(app, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Log(app)


@dataclass(frozen=True)
class Guard:
    """Turns strangers away before their body is read, and gives every failure the shape that its client expects."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # Within an app, Starlette raises its 404 and 405 in place of sending them.
        http = Http(scope)
        try:
            self.access.check_sender(http.headers)
            if scope["path"] != HEALTH:
                self.access.check_key(http.headers)
            await self.app(scope, receive, send)
            return
        except HTTPException as error:
            failure = ApiError(error.status_code, f"{http.method} {scope['path']}: {error.detail}")
        except Exception as error:
            failure = as_api_error(error)
        Entry.of(scope).error = failure
        await JSONResponse(vendor_of(http).error(failure), failure.status, failure.headers)(scope, receive, send)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", proxy_headers=False))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hangs up on the clients, which stops their generations. uvicorn would wait for the whole queue."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)
