"""The signals that stop a command: Ctrl-C, SIGTERM and a closed terminal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from treadle.runtime.errors import Stopped

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def on_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` for each stopping signal. Only the main thread can take signals, so elsewhere this does nothing."""
    numbers = list(STOPPING) if threading.current_thread() is threading.main_thread() else []
    if numbers and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        numbers.remove(signal.SIGHUP)
    before = {number: signal.signal(number, lambda number, frame: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Hold stopping signals back until the block has ended, so that they cannot leave its work half done."""
    received: list[int] = []
    try:
        with on_signals(received.append):
            yield
    finally:
        for number in dict.fromkeys(received):
            signal.raise_signal(number)


def stop_now(number: int) -> NoReturn:
    """Raise Stopped. As the handler of `on_signals`, it ends a command without saving."""
    raise Stopped(number)
