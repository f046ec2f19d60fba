"""Daemon threads, which never keep treadle from ending."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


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
