"""The background event loop, on which all of treadle's own coroutines run.

Nothing on it may wait for a file, a socket or a process's answer. Short work is allowed, such as pickling a request or
spawning a worker, which does not wait for its imports. The user's `async` functions might block, so they run on a
second `EventLoop`, which can be replaced.
"""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from treadle.runtime.threads import in_thread, promise

T = TypeVar("T")

RETIREMENT_POLL = 1.0  # seconds between a loop's checks of whether it should end


class EventLoop:
    """An asyncio event loop in a daemon thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self.retired = False
        in_thread(self._run)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start the coroutine, from any thread. Cancelling the future cancels it."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def ping(self) -> Future[None]:
        """Return a future that is done as soon as the loop is not blocked."""
        response = promise()
        try:
            self._loop.call_soon_threadsafe(response.set_result, None)
        except RuntimeError:  # it was retired, and has closed
            response.set_result(None)
        return response

    def current_task(self) -> asyncio.Task[Any] | None:
        """Return the task that is running at this moment. On a blocked loop, that is the one that blocks it."""
        return asyncio.current_task(self._loop)

    def retire(self) -> None:
        """End the loop once its tasks have finished."""
        self.retired = True

    def _run(self) -> None:
        async def until_retired() -> None:
            while not self.retired or len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(RETIREMENT_POLL)

        with contextlib.closing(self._loop):
            main = self._loop.create_task(until_retired())
            while not main.done():
                # asyncio lets these two escape from any task, which would end all the others.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_until_complete(main)


class SharedLoop:
    """An `EventLoop` that starts on first use, and again once it has been retired or the process has forked."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loop: EventLoop | None = None
        self._lock = threading.Lock()

    def get(self) -> EventLoop:
        with self._lock:
            if self._loop is None or self._loop.retired:
                self._loop = EventLoop()
            return self._loop


_background = SharedLoop()


def submit(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the background event loop. Coroutines start in the order in which they are submitted."""
    return _background.get().submit(coroutine)
