"""Tokenising rows and decoding media in the background: in worker processes, or in threads for small jobs."""

import functools
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.data.media.processor import MediaProcessor, ProcessedMedia
from treadle.data.sample import Media
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cores
from treadle.runtime.threads import in_thread
from treadle.runtime.workers.pool import WorkerPool
from treadle.runtime.workers.worker import Worker, WorkerLost

T = TypeVar("T")

TOKENIZER_THREADS = "TOKENIZERS_PARALLELISM"
SINGLE_THREADED = {"OMP_NUM_THREADS": "1", TOKENIZER_THREADS: "false"}
MAX_AUTO_WORKERS = 8
CACHED_TOKENS = 16_384  # of decoded media. Each token stands for 20 to 50 kB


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
        self._processes = WorkerPool(functools.partial(Worker, _Service, state, env=SINGLE_THREADED), max(1, count))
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


class _Service:
    """The object in a data worker."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return function(self.state, *args)


class Loader:
    """Decodes images and clips ahead of the packs that need them, and caches the latest few."""

    def __init__(self, processor: MediaProcessor, workers: DataWorkers | None = None) -> None:
        """The state of the `workers` must have the same processor. Without them, nothing is decoded ahead."""
        self.processor = processor
        self.workers = workers
        self._cache: OrderedDict[tuple[str, str], tuple[int, Future[ProcessedMedia]]] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, upcoming: Iterable[Media]) -> None:
        """Start decoding the first of these, up to half of the cache."""
        if not self.workers:
            return
        room = CACHED_TOKENS // 2
        for media in upcoming:
            self._future(media)
            room -= media.length
            if room <= 0:
                break

    def __call__(self, media: Media) -> ProcessedMedia:
        try:
            return self._future(media).result()
        except WorkerLost as error:
            raise InputError(f"{media.files[0]}: {error}") from None

    def _future(self, media: Media) -> Future[ProcessedMedia]:
        """Return the cached decoding, or start one. The least recently used ones make room."""
        with self._lock:
            cached = self._cache.pop(media.key, None)
            length, future = cached if cached else (media.length, self._start(media))
            while self._cache and self._cached_tokens() + media.length > CACHED_TOKENS:
                self._cache.popitem(last=False)
            self._cache[media.key] = (length, future)
        return future

    def _cached_tokens(self) -> int:
        return sum(length for length, _ in self._cache.values())

    def _start(self, media: Media) -> Future[ProcessedMedia]:
        if self.workers:
            return self.workers.submit(True, _load, media)
        return in_thread(self.processor.load, media)


def _load(state: Any, media: Media) -> ProcessedMedia:
    return state.processor.load(media)
