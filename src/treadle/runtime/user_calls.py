"""Calling the user's function in this process, with a time-out that holds even if the function blocks.

A plain function gets a thread. `async` functions share one event loop, since an HTTP client or a semaphore belongs to
one. That loop is not the caller's, so a coroutine that blocks it stops nothing of treadle's: the loop is left behind
with its thread, and later calls get a new one.
"""

import asyncio
import contextlib
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from typing import Any

from treadle.runtime.background import in_thread, promise

RESPONSE = 0.5  # seconds in which a loop must respond after a time-out, or it counts as blocked


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def call(
    function: Callable[..., Any], arguments: Mapping[str, Any], timeout: float | None, repeatable: bool = False
) -> Any:
    """Return `function(**arguments)`, or raise TimeoutError after `timeout` seconds.

    If another call blocks the shared loop, this one moves to a loop of its own: always if it has not begun, and
    otherwise only if it is `repeatable`.
    """
    bound = functools.partial(function, **arguments)
    if is_async(function):
        return await call_async(bound, timeout, repeatable)
    running = in_thread(_without_exit, bound)
    if not await _ends_within(running, timeout):
        raise timed_out(timeout)
    return running.result()


async def call_async(start: Callable[[], Awaitable[Any]], timeout: float | None, repeatable: bool = False) -> Any:
    """Like `call`, for a function without arguments that returns an awaitable."""
    with contextlib.suppress(_Stranded):
        return await _Loop.shared().run(start, timeout, repeatable)
    own = _Loop()
    try:
        return await own.run(start, timeout, repeatable=False)
    except _Stranded:
        raise timed_out(timeout) from None
    finally:
        own.retire()


def timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"no result after {timeout:g} seconds")


def _without_exit(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except SystemExit as error:
        raise _exited(error) from error


def _exited(error: SystemExit) -> RuntimeError:
    """SystemExit itself would end the caller's event loop."""
    return RuntimeError(f"it called sys.exit({error.code!r})")


async def _ends_within(future: Future[Any], timeout: float | None) -> bool:
    waiter = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waiter], timeout=timeout)
    finally:
        if not waiter.cancel():
            waiter.exception()  # the caller reads it from `future`, and asyncio would report it as never retrieved
    return future.done()


class _Stranded(Exception):
    """Another call has blocked the loop, and this one may be made again."""


class _Loop:
    """An event loop in a thread of its own."""

    _shared: "_Loop | None" = None
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._retired = False
        in_thread(self._serve)

    @classmethod
    def shared(cls) -> "_Loop":
        with cls._lock:
            if cls._shared is None or cls._shared._retired:
                cls._shared = cls()
            return cls._shared

    def retire(self) -> None:
        """Give it no more calls. It ends once those that it has are over."""
        self._retired = True

    async def run(self, start: Callable[[], Awaitable[Any]], timeout: float | None, repeatable: bool) -> Any:
        began: Future[Any] = Future()  # its result is the task; cancelling it withdraws the call
        ended = promise()

        async def work() -> None:
            if not began.set_running_or_notify_cancel():
                return
            began.set_result(asyncio.current_task())
            try:
                ended.set_result(await start())
            except SystemExit as error:
                ended.set_exception(_exited(error))
            except asyncio.CancelledError:
                ended.set_exception(RuntimeError("it was cancelled"))
            except Exception as error:
                ended.set_exception(error)

        running = asyncio.run_coroutine_threadsafe(work(), self._loop)
        try:
            # The time-out starts with the call, so a queue of calls that each block briefly fails none of them.
            await _ends_within(began, timeout)
            if began.cancel():
                self.retire()
                raise _Stranded
            if await _ends_within(ended, timeout):
                return ended.result()
        finally:
            with contextlib.suppress(RuntimeError):  # a retired loop may have closed
                running.cancel()
        if await self._is_blocked():
            self.retire()
            if repeatable and asyncio.current_task(self._loop) is not began.result():
                raise _Stranded
        raise timed_out(timeout)

    async def _is_blocked(self) -> bool:
        response = promise()
        try:
            self._loop.call_soon_threadsafe(response.set_result, None)
        except RuntimeError:  # it was retired, and has closed
            return False
        return not await _ends_within(response, RESPONSE)

    def _serve(self) -> None:
        async def until_retired() -> None:
            while not self._retired or len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(1)

        with contextlib.closing(self._loop):
            main = self._loop.create_task(until_retired())
            while not main.done():
                with contextlib.suppress(SystemExit):  # from a task that the user's function has started
                    self._loop.run_until_complete(main)
