"""Daemon threads, which never keep treadle from ending."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, Self, TypeVar

T = TypeVar("T")

WAIT_AFTER_ERROR = 2.0  # seconds


def promise() -> Future[Any]:
    """Return a future that cannot be cancelled, so its result can always be set."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Call the function in a new thread. Unlike an executor's, that thread is not waited for at exit."""
    future: Future[T] = promise()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Prefetcher:
    """Makes an iterator's next item in a thread. The end of a `with` block waits for the item that is being made.

    After an error it waits only briefly, since that thread may itself be waiting for a rank that hangs.
    """

    def __init__(self) -> None:
        self._upcoming: Future[Any] | None = None

    def __call__(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the items, and make each next one while this one is used."""
        self._upcoming = in_thread(next, items, None)
        while (item := self._upcoming.result()) is not None:
            self._upcoming = in_thread(next, items, None)
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._upcoming:
            wait([self._upcoming], timeout=None if error is None else WAIT_AFTER_ERROR)
        self._upcoming = None
