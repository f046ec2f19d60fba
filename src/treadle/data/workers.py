"""Tokenising rows and decoding media in the background: in worker processes, or in threads for small jobs."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.runtime.machine import cores
from treadle.runtime.workers.pool import WorkerPool
from treadle.runtime.workers.worker import Worker

T = TypeVar("T")

TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", TOKENIZER_THREADS: "false"}
MAX_AUTO_WORKERS = 8


@contextmanager
def tokenizer_pool_disabled() -> Iterator[None]:
    """Turn off the tokenizer's own thread pool, unless the user has set it.

    Each of our threads tokenises its own rows, and that pool would starve the one that holds the GIL.
    """
    was_set = TOKENIZER_THREADS in os.environ
    os.environ.setdefault(TOKENIZER_THREADS, "false")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(TOKENIZER_THREADS, None)


class DataWorkers:
    """Threads and worker processes that run `function(state, *args)`.

    A process starts only when it is needed, and gets the state once. If it crashes, as a decoder can on a damaged file,
    its call fails with WorkerLost.
    """

    def __init__(self, state: Any, count: int | str) -> None:
        """`count` is the number of processes, or "auto"."""
        if not isinstance(count, int):
            count = min(MAX_AUTO_WORKERS, cores(sharers=int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
        self.state = state
        self.count = count
        self._threads = ThreadPoolExecutor(max(2, count))
        self._processes = WorkerPool(functools.partial(Worker, _DataService, state, env=SINGLE_THREADED), max(1, count))
        weakref.finalize(self, self._processes.close)

    def submit(self, use_process: bool, function: Callable[..., T], *args: Any) -> Future[T]:
        """Start a call: in a process if that is asked for and `count` allows any, and otherwise in a thread."""
        if use_process and self.count:
            return self._processes.call("run", function, *args)
        return self._threads.submit(function, self.state, *args)

    def in_order(self, tasks: Iterable[T]) -> Iterator[T]:
        """Yield the tasks in order, but take them from the iterable, which starts them, a few ahead."""
        started: deque[T] = deque()
        for task in tasks:
            started.append(task)
            if len(started) > max(2, self.count):
                yield started.popleft()
        yield from started

    def release_idle(self) -> None:
        """End the idle processes, to free their memory. Later calls start new ones."""
        self._processes.release_idle()


class _DataService:
    """The object in a data worker."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return function(self.state, *args)
