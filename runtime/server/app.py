"""The routes, and the course of one request from its body to its last chunk."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

import uvicorn
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.model import Model
from runtime.reply import Reply
from runtime.server.access import Access, Guard
from runtime.server.errors import ApiError
from runtime.server.requests import ChatRequest, Common, CompletionRequest
from runtime.server.responses import ChatShape, CompletionShape, Json, Shape
from runtime.server.worker import Job, Worker
from runtime.text.parser import Piece

MAX_WAITING = 16
MAX_BODY = 4 << 20
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(model: Model, access: Access, max_waiting: int = MAX_WAITING, max_body: int = MAX_BODY) -> Starlette:
    worker = Worker(model, max_waiting)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "deltaport"}
    card["max_model_len"] = model.context

    async def generate(kind: type[Common], shape: type[Shape], request: Request) -> ASGIApp:
        return Exchange(worker, kind.parse(await _read_json(request, max_body)), shape(model.name))

    async def models(request: Request) -> Response:
        if (name := request.path_params.get("name")) not in (None, model.name):
            raise ApiError(404, f"this server has only the model {model.name}", "model_not_found", "model")
        return JSONResponse(card if name else {"object": "list", "data": [card]})

    routes = [
        Route("/v1/chat/completions", partial(generate, ChatRequest, ChatShape), methods=["POST"]),
        Route("/v1/completions", partial(generate, CompletionRequest, CompletionShape), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
    ]
    # A browser's preflight carries no key, so it has to be answered before the guard.
    cors = Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    middleware = [*([cors] if access.origins else []), Middleware(Guard, access=access)]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hangs up on the clients, which stops their generations. uvicorn would wait for the whole queue."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


@dataclass(frozen=True)
class Exchange:
    """The response to a request for text. It watches the connection throughout, also in the queue and unstreamed."""

    worker: Worker
    request: Common
    shape: Shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so the next message is the disconnect.
        try:
            if answering in (await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED))[0]:
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self.worker.submit(self.request.start) as job:
            reply = await job.started()
            if not self.request.stream:
                async for _ in job.pieces():
                    pass
                await JSONResponse(self.shape.whole(reply))(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            async for chunk in self._chunks(job, reply):
                event = f"data: {json.dumps(chunk)}\n\n"
                await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
            await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _chunks(self, job: Job, reply: Reply) -> AsyncIterator[Json]:
        try:
            yield self.shape.chunk(Piece())
            async for piece in job.pieces():
                yield self.shape.chunk(piece)
            yield self.shape.chunk(Piece(), reply.finish)
            if self.request.stream_options.include_usage:
                yield self.shape.usage_chunk(reply)
        except ApiError as error:  # The status has gone out already.
            yield error.body


async def _read_json(request: Request, limit: int) -> object:
    too_large = partial(ApiError, 413, f"the body is larger than {limit:,} bytes. See --max-body", "request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large()
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large()
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response
        case HTTPException():
            return ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}").response
        case ClientDisconnect():
            return ApiError(400, "the body is incomplete").response
    return ApiError(500, "the request failed. The server's log has the details").response
