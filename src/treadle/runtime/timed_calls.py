"""Calling the user's function in this process, with a time-out that holds even if the function blocks.

A plain function gets a thread. `async` functions share one event loop, since an HTTP client or a semaphore belongs to
one. That loop is not treadle's own, so a coroutine that blocks it stops nothing else: the loop is abandoned with its
thread, and later calls get a new one.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from treadle.runtime.event_loop import EventLoop, SharedLoop
from treadle.runtime.threads import in_thread, promise

PING_TIMEOUT = 0.5  # seconds in which a loop must respond after a call has timed out, or it counts as blocked

_user_loop = SharedLoop()


class _LoopBlocked(Exception):
    """Another call has blocked the loop, and this one may be made again."""


def is_async(function: Any) -> bool:
    """Return whether calling this function, partial or callable object gives a coroutine."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"no result after {timeout:g} seconds")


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
    running = in_thread(_exit_as_error()(bound))
    if not await _ends_within(running, timeout):
        raise timed_out(timeout)
    return running.result()


async def call_async(start: Callable[[], Awaitable[Any]], timeout: float | None, repeatable: bool = False) -> Any:
    """Like `call`, for a function without arguments that returns an awaitable."""
    with contextlib.suppress(_LoopBlocked):
        return await _call_on(_user_loop.get(), start, timeout, repeatable)
    own_loop = EventLoop()
    try:
        return await _call_on(own_loop, start, timeout, repeatable=False)
    except _LoopBlocked:
        raise timed_out(timeout) from None
    finally:
        own_loop.retire()


async def _call_on(
    loop: EventLoop, start: Callable[[], Awaitable[Any]], timeout: float | None, repeatable: bool
) -> Any:
    """Await `start()` on another thread's loop, and retire that loop if it turns out to be blocked."""
    began: Future[Any] = Future()  # its result is the task; cancelling it withdraws the call
    ended = promise()

    async def run() -> None:
        if not began.set_running_or_notify_cancel():
            return
        began.set_result(asyncio.current_task())
        try:
            with _exit_as_error():
                ended.set_result(await start())
        except asyncio.CancelledError:
            ended.set_exception(RuntimeError("it was cancelled"))
        except Exception as error:
            ended.set_exception(error)

    running = loop.submit(run())
    try:
        # The time-out starts with the call, so a queue of calls that each block briefly fails none of them.
        await _ends_within(began, timeout)
        if began.cancel():
            loop.retire()
            raise _LoopBlocked
        if await _ends_within(ended, timeout):
            return ended.result()
    finally:
        with contextlib.suppress(RuntimeError):  # a retired loop may have closed
            running.cancel()
    if not await _ends_within(loop.ping(), PING_TIMEOUT):
        loop.retire()
        if repeatable and loop.current_task() is not began.result():
            raise _LoopBlocked
    raise timed_out(timeout)


@contextlib.contextmanager
def _exit_as_error() -> Iterator[None]:
    """Turn the user's attempt to end the program into an ordinary failure of that call."""
    try:
        yield
    except SystemExit as error:
        raise RuntimeError(f"it called sys.exit({error.code!r})") from error
    except KeyboardInterrupt as error:  # Ctrl-C goes to the main thread, so the function raised this one itself
        raise RuntimeError("it raised KeyboardInterrupt") from error


async def _ends_within(future: Future[Any], timeout: float | None) -> bool:
    waiter = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waiter], timeout=timeout)
    finally:
        if not waiter.cancel():
            waiter.exception()  # the caller reads it from `future`, and asyncio would report it as never retrieved
    return future.done()
