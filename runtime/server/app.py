"""The routes, and what stands before them."""

import asyncio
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
from runtime.server import page
from runtime.server.access import Access
from runtime.server.dialects import COUNTERS, GENERATORS, vendor_of
from runtime.server.dialects.base import Body
from runtime.server.errors import ApiError, as_api_error
from runtime.server.exchange import Exchange
from runtime.server.limits import MAX_BODY, MAX_WAITING, read_body, read_json
from runtime.server.log import Entry, Log
from runtime.server.models import Models, Only, not_found
from runtime.server.request import Request
from runtime.server.worker import Worker

HEALTH = "/health"
SIDE_QUEUE = 64
"""Requests that may wait to be parsed, and to be counted. Neither waits for the model, or holds up the event loop."""


def create_app(
    served: Model | Models, access: Access, max_waiting: int = MAX_WAITING, max_body: int = MAX_BODY
) -> ASGIApp:
    parser, counter, generator = Worker("parse", SIDE_QUEUE), Worker("count", SIDE_QUEUE), Worker("model", max_waiting)
    models, started = served if isinstance(served, Models) else Only(served), int(time.time())

    async def read(dialect: type[Body], http: Http) -> tuple[str, Body, Request]:
        content = await read_body(http, max_body)
        body, request = await parser.run(lambda: dialect.parse(read_json(content)))
        return models.name_for(body.model), body, request

    async def generate(dialect: type[Body], http: Http) -> ASGIApp:
        name, body, request = await read(dialect, http)
        return Exchange(generator, partial(models.use, name), request, body.writer(name))

    async def count(dialect: type[Body], http: Http) -> Response:
        name, _, request = await read(dialect, http)
        return JSONResponse(
            vendor_of(http).count(await counter.run(lambda: request.count_tokens(models.tokenizer(name))))
        )

    async def cards(http: Http) -> Response:
        vendor, contexts = vendor_of(http), await asyncio.to_thread(models.contexts)
        if (name := http.path_params.get("name")) is None:
            return JSONResponse(vendor.cards([vendor.card(*each, started) for each in contexts.items()]))
        if name not in contexts:
            raise not_found(name)
        return JSONResponse(vendor.card(name, contexts[name], started))

    async def markdown(http: Http) -> Response:
        content = await read_body(http, max_body)
        return JSONResponse(await counter.run(lambda: page.render(read_json(content))))

    async def health(http: Http) -> Response:
        return JSONResponse({"status": "ok"})

    routes = [
        *(Route(path, partial(generate, dialect), methods=["POST"]) for path, dialect in GENERATORS.items()),
        *(Route(path, partial(count, dialect), methods=["POST"]) for path, dialect in COUNTERS.items()),
        Route("/v1/models", cards),
        Route("/v1/models/{name:path}", cards),
        *(Route(path, lambda http: page.file(http.scope["path"])) for path in page.FILES),
        Route("/page/markdown", markdown, methods=["POST"]),
        Route("/page/places", lambda http: JSONResponse(models.places())),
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
            if scope["path"] not in (HEALTH, *page.FILES):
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
