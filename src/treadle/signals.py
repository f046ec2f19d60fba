"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from treadle.errors import Stopped


@contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Does nothing outside the main thread, which alone can take signals."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, frame: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def stop_now(number: int) -> NoReturn:
    raise Stopped(number)
