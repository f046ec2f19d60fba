"""Work on rows and media in the background: in processes, or in threads where those would not repay their start."""

import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.data.media.processor import Processed, Processor
from treadle.data.sample import Media
from treadle.runtime.background import Child, in_thread, parent
from treadle.runtime.errors import InputError, TreadleError
from treadle.runtime.machine import cores

T = TypeVar("T")
POOL = "TOKENIZERS_PARALLELISM"
HELD = 16_384  # tokens of decoded media. Each stands for 20 to 50 kB


class Crashed(TreadleError):
    """A worker's process ended. A decoder can do that on a damaged file."""


@contextmanager
def unpooled() -> Iterator[None]:
    """Each thread tokenises its own rows. The tokenizer's pool would starve the one that holds Python's lock."""
    given = POOL in os.environ
    os.environ.setdefault(POOL, "false")
    try:
        yield
    finally:
        if not given:
            os.environ.pop(POOL, None)


class Workers:
    """Each call is `function(state, *arguments)`. A process gets the state once, and starts only when it is needed."""

    def __init__(self, state: Any, count: int | str) -> None:
        own = cores(sharers=int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        self.state = state
        self.count = count if isinstance(count, int) else min(8, own)
        self._threads = ThreadPoolExecutor(max(2, self.count))
        self._idle: deque[Child] = deque()
        self._room = threading.Semaphore(self.count)
        weakref.finalize(self, _end, self._idle)

    def submit(self, apart: bool, function: Callable[..., T], *arguments: Any) -> Future[T]:
        if apart and self.count:
            return self._threads.submit(self._in_process, function, arguments)
        return self._threads.submit(function, self.state, *arguments)

    def in_order(self, futures: Iterable[T]) -> Iterator[T]:
        """Takes items, and so starts their work, a few ahead of the one that it gives."""
        started: deque[T] = deque()
        for future in futures:
            started.append(future)
            if len(started) > max(2, self.count):
                yield started.popleft()
        yield from started

    def rest(self) -> None:
        _end(self._idle)

    def _in_process(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        with self._room:
            try:
                child = self._idle.pop()
                first = []
            except IndexError:
                alone = {"OMP_NUM_THREADS": "1", POOL: "false"}
                child = Child("treadle.data.workers", alone)
                first = [self.state]
            try:
                for message in (*first, (function, arguments)):
                    child.connection.send(message)
                result: T = child.connection.recv()
            except (EOFError, OSError):
                raise Crashed(f"its worker's process ended with {child.kill()}") from None
            self._idle.append(child)
        if isinstance(result, Exception):
            raise result
        return result


def _end(children: deque[Child]) -> None:
    while children:
        children.pop().kill()


class Loader:
    """Decoded media: those that packs are about to need, and the latest few."""

    def __init__(self, processor: Processor, workers: Workers | None = None) -> None:
        """The workers' state has the processor."""
        self.processor = processor
        self.workers = workers
        self._held: OrderedDict[tuple[str, str], tuple[int, Future[Processed]]] = OrderedDict()
        self._lock = threading.Lock()

    def expect(self, coming: Iterable[Media]) -> None:
        room = HELD // 2
        for media in coming if self.workers else ():
            self._future(media)
            if (room := room - media.length) <= 0:
                break

    def __call__(self, media: Media) -> Processed:
        try:
            return self._future(media).result()
        except Crashed as error:
            raise InputError(f"{media.files[0]}: {error}") from None

    def _future(self, media: Media) -> Future[Processed]:
        with self._lock:
            held = self._held.pop(media.key, None) or (media.length, self._start(media))
            while self._held and sum(length for length, _ in self._held.values()) + media.length > HELD:
                self._held.popitem(last=False)
            self._held[media.key] = held
        return held[1]

    def _start(self, media: Media) -> Future[Processed]:
        return self.workers.submit(True, _load, media) if self.workers else in_thread(self.processor.load, media)


def _load(state: Any, media: Media) -> Processed:
    return state.processor.load(media)


def _serve() -> None:
    from transformers.dynamic_module_utils import init_hf_modules

    connection = parent()
    init_hf_modules()  # where a tokenizer's own code lies, if the user has allowed any
    state = connection.recv()
    while True:
        function, arguments = connection.recv()
        try:
            result = function(state, *arguments)
        except Exception as error:
            result = error
        connection.send(result)


if __name__ == "__main__":
    try:
        _serve()
    except (EOFError, ConnectionError):
        os._exit(0)
