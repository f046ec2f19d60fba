"""A pool of interchangeable workers."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from treadle.runtime.workers.worker import Worker, WorkerLost


class WorkerPool:
    """Up to `size` workers, each with one call at a time, so a hang or a crash fails only the call that caused it.

    A worker starts when a call finds none idle. That is also how a lost one is replaced.
    """

    def __init__(self, start_worker: Callable[[], Worker], size: int) -> None:
        self._start_worker = start_worker
        self._size = size
        self._threads = ThreadPoolExecutor(size)  # each waits for one worker
        self._idle: deque[Worker] = deque()
        self._workers: set[Worker] = set()
        self._closed = False

    def __len__(self) -> int:
        """Return the number of workers that are running."""
        return len(self._workers)

    def start_all(self) -> None:
        """Start every worker now, and wait for them. Raise the error of one that fails to start."""
        workers = [self._add_worker() for _ in range(self._size - len(self))]
        for worker in workers:
            worker.started.result()
        self._idle.extend(workers)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Future[Any]:
        """Like `Worker.call`, on the next free worker. Calls start in order, and the wait does not count as time."""
        return self._threads.submit(self._call, method, args, timeout)

    def release_idle(self) -> None:
        """End the workers that have no call, to free their memory."""
        while worker := self._take_idle():
            self._remove(worker)

    def close(self) -> None:
        """End all workers. Calls that have not started are cancelled, and the others fail."""
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers):
            self._remove(worker)

    def _call(self, method: str, args: tuple[Any, ...], timeout: float | None) -> Any:
        worker = self._take_idle() or self._add_worker()
        try:
            return worker.call(method, *args, timeout=timeout).result()
        finally:
            if worker.failure:
                self._remove(worker)
            else:
                self._idle.append(worker)

    def _take_idle(self) -> Worker | None:
        while True:
            try:
                worker = self._idle.popleft()
            except IndexError:
                return None
            if not worker.failure:
                return worker
            self._remove(worker)

    def _add_worker(self) -> Worker:
        worker = self._start_worker()
        self._workers.add(worker)
        if self._closed:  # while it was starting
            self._remove(worker)
            raise WorkerLost("the pool was closed")
        return worker

    def _remove(self, worker: Worker) -> None:
        self._workers.discard(worker)
        worker.close()
