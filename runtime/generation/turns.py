"""Lets threads and asyncio tasks share a model, which works on one sequence at a time.

No call waits for another's reader. Whoever needs the model generates the rest of the call that has it, and leaves that
for its reader. So a reply that nobody reads blocks no one, and each reply is computed just as it would be alone.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from threading import Condition, Event, Thread, current_thread
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from runtime.errors import DeltaportError

DISPLACED = "a newer call took over the model, which works on one sequence at a time"
CLOSED = "the model is closed. Load it again"


class Cancel(Event):
    """Ends one call. It also counts as set while the caller's own event is, which may serve many."""

    def __init__(self, callers: Event | None = None) -> None:
        super().__init__()
        self._callers = callers or Event()

    def is_set(self) -> bool:
        return super().is_set() or self._callers.is_set()


class Turn[T](Iterator[T]):
    """One call. It gets in line when it is first read. A step that gives None has nothing to show yet."""

    def __init__(self, line: Line, steps: Generator[T | None], cancel: Cancel) -> None:
        self.steps, self.cancel = steps, cancel
        self.owner: object = None
        """The thread or task that made it and alone has read it. Its next call ends this one."""
        self.ended = False
        """No more steps will run."""
        self.read_out = False
        """The reader has seen its end, and did not cause it."""
        self.ready: deque[T] = deque()
        self._line, self._maker, self._closed = line, _caller(), False
        self._error: BaseException | None = None

    def __next__(self) -> T:
        self._get_in_line()
        while not (self.ready or self.ended):
            self._line.advance(self)
        with self._line.changed:
            if self.ready:
                return self.ready.popleft()
        if error := self._error:
            self._error, self._closed = None, True
            raise error
        self.read_out = self.read_out or not self._closed
        raise StopIteration

    async def __aiter__(self) -> AsyncGenerator[T]:
        try:
            while True:
                self._get_in_line()
                while not (self.ready or self.ended):
                    await asyncio.wrap_future(self._line.thread.submit(self._line.advance, self))
                if (item := next(self, None)) is None:
                    return
                yield item
        finally:
            self.close()

    def close(self) -> None:
        """Any thread may call this. It does not wait for a step that is running."""
        with self._line.changed:
            self._closed = True
            self.stop(None)
            self.ready.clear()

    def stop(self, error: BaseException | None) -> None:
        if not self.ended:
            self.cancel.set()
            self.end(error)

    def end(self, error: BaseException | None) -> None:
        """The reader gets `error` after all that is ready."""
        if not self.ended:
            self._error, self.ended = error, True
        self._line.release(self)

    def _get_in_line(self) -> None:
        with self._line.changed:
            if _caller() is not self._maker:
                self._maker = None
            self.owner = self._maker
            if not self.ended:
                self._line.waiting.setdefault(self)


class Line:
    """The calls of one model. It holds them weakly, so one that is dropped is not finished."""

    def __init__(self, exclusive: AbstractContextManager[object]) -> None:
        self.exclusive = exclusive
        """Held during a step, against other models on the device."""
        self.changed = Condition()
        """Guards the line and its turns. It is not held during a step."""
        self.waiting: WeakKeyDictionary[Turn[Any], None] = WeakKeyDictionary()
        """In order. The first has the model."""
        self.thread = ThreadPoolExecutor(1, "model")
        """Runs the steps that asyncio tasks wait for."""
        self._open: WeakSet[Turn[Any]] = WeakSet()
        self._running: Turn[Any] | None = None
        self._runner: Thread | None = None
        self._closed = False

    def join[T](self, steps: Generator[T | None], cancel: Cancel) -> Turn[T]:
        with self.changed:
            if self._closed:
                raise DeltaportError(CLOSED)
            for older in [turn for turn in self.waiting if turn.owner is _caller()]:
                older.stop(DeltaportError(DISPLACED))
            self._open.add(turn := Turn(self, steps, cancel))
            return turn

    def advance(self, wanted: Turn[Any]) -> None:
        """Brings `wanted` one step nearer: runs one of the call that has the model, or waits for one that runs."""
        with self.changed:
            if wanted.ready or wanted.ended:
                return
            turn = next(iter(self.waiting))
            if turn is not wanted and wanted.cancel.is_set():
                wanted.end(None)
                return
            if not self._idle():
                self.changed.wait()
                return
            self._running, self._runner = turn, current_thread()
        self._step(turn, own=turn is wanted)

    def release(self, turn: Turn[Any]) -> None:
        with self.changed:
            self.waiting.pop(turn, None)
            if turn is not self._running:
                turn.steps.close()
            self.changed.notify_all()

    def close(self) -> None:
        """Ends every call, and waits until none is using the model."""
        with self.changed:
            self._closed = True
            for turn in list(self._open):
                turn.stop(DeltaportError(CLOSED))
            self.changed.wait_for(self._idle)

    def _idle(self) -> bool:
        """Ctrl+C can come between any two lines, so a thread may find its own step still noted."""
        return not self._running or self._runner is current_thread()

    def _step(self, turn: Turn[Any], own: bool) -> None:
        item, failure = None, None
        try:
            with self.exclusive:
                item = next(turn.steps)
        except Exception as error:
            failure = error
        except BaseException:  # Ctrl+C is meant for this thread, whichever call it has cut short.
            failure = StopIteration() if own else DeltaportError("another thread was interrupted within this call")
            raise
        finally:
            with self.changed:
                self._running = None
                if failure or turn.ended:
                    turn.end(None if isinstance(failure, StopIteration) else failure)
                elif item is not None:
                    turn.ready.append(item)
                self.changed.notify_all()


def _caller() -> object:
    try:
        return asyncio.current_task() or current_thread()
    except RuntimeError:  # no event loop runs here
        return current_thread()
