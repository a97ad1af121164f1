"""The one thread that runs the model, and the queue of requests before it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from threading import Event

from runtime.errors import DeltaportError
from runtime.model import Model
from runtime.reply import Reply
from runtime.server.errors import ApiError
from runtime.text.parser import Piece
from runtime.text.prompt import PromptTooLong

logger = logging.getLogger(__name__)

Start = Callable[[Model, Event], Reply]


class Job:
    """Carries one reply from the model's thread to the event loop. The model never waits for a slow reader."""

    def __init__(self, start: Start) -> None:
        self.cancel = Event()
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Reply | Piece | ApiError | None] = asyncio.Queue()

    async def started(self) -> Reply:
        """Waits for the request's turn. Only the model's thread may iterate over the reply."""
        reply = await self._next()
        assert isinstance(reply, Reply)
        return reply

    async def pieces(self) -> AsyncIterator[Piece]:
        while isinstance(piece := await self._next(), Piece):
            yield piece

    def run(self, model: Model) -> None:
        reply = None
        try:
            with closing(reply := self._start(model, self.cancel)):
                self._put(reply)
                for piece in reply:
                    self._put(piece)
            self._put(None)
        except PromptTooLong as error:
            self._put(ApiError(400, str(error), "context_length_exceeded"))
        except DeltaportError as error:  # Once a request has been accepted, a fault is the device's.
            self._put(ApiError(400 if reply is None else 500, str(error)))
        except Exception:
            logger.exception("A request failed")
            self._put(ApiError(500, "the request failed. The server's log has the details"))

    def _put(self, event: Reply | Piece | ApiError | None) -> None:
        if not self.cancel.is_set():
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _next(self) -> Reply | Piece | None:
        if isinstance(event := await self._events.get(), ApiError):
            raise event
        return event


class Worker:
    def __init__(self, model: Model, max_waiting: int) -> None:
        self.model, self.max_waiting = model, max_waiting
        self._thread = ThreadPoolExecutor(1, "model")
        self._turn = asyncio.Lock()  # Requests wait here, in order, and one that is cancelled leaves nothing behind.
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def submit(self, start: Start) -> AsyncIterator[Job]:
        """Leaving the block, in whatever way, stops the job or takes it out of the queue."""
        if len(self._tasks) > self.max_waiting:
            raise ApiError(429, f"the queue of {self.max_waiting} requests is full. Try again soon", "queue_full")
        job = Job(start)
        self._tasks.add(task := asyncio.create_task(self._run(job)))
        task.add_done_callback(self._tasks.discard)
        try:
            yield job
        finally:
            job.cancel.set()
            task.cancel()
            self._tasks.discard(task)

    async def _run(self, job: Job) -> None:
        async with self._turn:
            await asyncio.wrap_future(self._thread.submit(job.run, self.model))
