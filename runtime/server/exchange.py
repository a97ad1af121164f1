"""The course of a request for text, from the queue to its last event."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import closing
from dataclasses import dataclass
from time import monotonic

from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from runtime.server.dialects.base import Writer
from runtime.server.errors import as_api_error
from runtime.server.log import Entry
from runtime.server.request import Json, Request
from runtime.server.worker import Job, Use, Worker

PAUSE = 0.03
"""Seconds between a stream's writes. Waking this thread for every token would slow the model's."""
HEARTBEAT = 10.0
"""The longest silence in a stream. Clients give up on one, and a queue or a long prompt can take many minutes."""
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(frozen=True)
class Exchange:
    """A response that watches its connection throughout, also in the queue and unstreamed."""

    worker: Worker
    use: Use
    request: Request
    writer: Writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        Entry.of(scope).replies = self.writer.replies
        answer = self._stream if self.request.stream else self._whole
        with closing(Job(self.worker, self.use, self.request)) as job:
            answering = asyncio.create_task(answer(job, scope, receive, send))
            leaving = asyncio.ensure_future(receive())  # The body has been read, so the next message is the disconnect.
            try:
                if answering in (await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED))[0]:
                    answering.result()
            finally:
                answering.cancel()
                leaving.cancel()

    async def _whole(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        while (steps := await job.collect(1, HEARTBEAT)) is not None:
            self.writer.write(steps)
        await JSONResponse(self.writer.whole())(scope, receive, send)

    async def _stream(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: Iterable[Json]) -> None:
            text = "".join(map(self.writer.frame, events))
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        batches = self._batches(job)
        first = await anext(batches)  # Until then, a failure can still have its own status.
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            await write(first)
            async for events in batches:
                await write(events)
        except Exception as error:
            Entry.of(scope).error = failure = as_api_error(error)
            await write(self.writer.fail(failure))
        await send({"type": "http.response.body", "body": self.writer.last_words})

    async def _batches(self, job: Job) -> AsyncIterator[list[Json]]:
        due = monotonic() + HEARTBEAT
        while (steps := await job.collect(PAUSE, HEARTBEAT)) is not None:
            if (events := self.writer.write(steps)) or monotonic() >= due:
                yield events or list(self.writer.beat())
                due = monotonic() + HEARTBEAT
        yield list(self.writer.close())
