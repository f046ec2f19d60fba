"""Says what a command is doing, once it has taken more than a few seconds."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treadle.runtime import terminal

QUIET_SECONDS = 3

Begin = Callable[[str], None]


@contextmanager
def telling_if_slow(first: str) -> Iterator[Begin]:
    """Yield a function that takes each stage of the work. After `QUIET_SECONDS`, stages are shown on standard error."""
    lock = threading.Lock()
    current = first
    is_slow = False

    def begin(stage: str) -> None:
        nonlocal current
        with lock:
            current = stage
            if is_slow:
                terminal.say(f"treadle: {stage} ...", err=True)

    def break_silence() -> None:
        nonlocal is_slow
        with lock:
            is_slow = True
            terminal.say(f"treadle: {current} ...", err=True)

    timer = threading.Timer(QUIET_SECONDS, break_silence)
    timer.start()
    try:
        yield begin
    finally:
        timer.cancel()
        timer.join()
