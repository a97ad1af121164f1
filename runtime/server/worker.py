"""A thread with a queue before it, and the job that carries replies from the model's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from threading import Event

from runtime.errors import DeltaportError
from runtime.model import Model
from runtime.reply import Reply
from runtime.server.errors import ApiError
from runtime.server.request import Request
from runtime.text.parser import Piece


class Worker:
    """Does one piece of work at a time, in order of arrival."""

    def __init__(self, name: str, max_waiting: int) -> None:
        self._thread, self._max_waiting = ThreadPoolExecutor(1, name), max_waiting
        self._turn = asyncio.Lock()  # Work waits here, so that what is cancelled leaves nothing behind.
        self._present = 0

    async def run[T](self, work: Callable[[], T]) -> T:
        if self._present > self._max_waiting:
            raise ApiError(429, f"the queue of {self._max_waiting} requests is full. Try again soon", "queue_full")
        self._present += 1
        try:
            async with self._turn:
                return await asyncio.wrap_future(self._thread.submit(work))
        finally:
            self._present -= 1


@dataclass(frozen=True)
class Began:
    reply: Reply


@dataclass(frozen=True)
class Ended:
    reply: Reply


Use = Callable[[], AbstractContextManager[Model]]
"""Gives a request its model, once its turn has come."""
Step = Began | Piece | Ended


class Job:
    """Generates a request's replies, one after another. The model neither waits for the reader nor wakes it."""

    def __init__(self, worker: Worker, use: Use, request: Request) -> None:
        self._use, self._request = use, request
        self._steps: deque[Step] = deque()
        self._cancel = Event()
        self._turn_came: Future[None] = Future()
        self._running = asyncio.wrap_future(self._turn_came)
        self._task = asyncio.create_task(worker.run(self._generate))

    async def collect(self, pause: float, patience: float) -> list[Step] | None:
        """The steps of the next `pause` seconds, or None at the end. In the queue it waits for up to `patience`."""
        either = (self._task, self._running)
        if (await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED))[0]:
            await asyncio.wait([self._task], timeout=pause)
        if self._task.done() and not self._steps:
            self._task.result()
            return None
        return [self._steps.popleft() for _ in range(len(self._steps))]

    def close(self) -> None:
        """Stops the generation, or leaves the queue."""
        self._cancel.set()
        self._task.cancel()

    def _generate(self) -> None:
        self._turn_came.set_result(None)
        with self._use() as model:
            self._reply(model)

    def _reply(self, model: Model) -> None:
        for choice in range(self._request.choices):
            if self._cancel.is_set():
                return
            with closing(self._request.start(model, choice, self._cancel)) as reply:
                self._steps.append(Began(reply))
                try:
                    for piece in reply:
                        self._steps.append(piece)
                except DeltaportError as error:  # Once a request has been accepted, a fault is the device's.
                    raise ApiError(500, str(error)) from None
            self._steps.append(Ended(reply))
