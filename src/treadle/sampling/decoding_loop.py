"""Driving a sampler for requests that arrive from other threads at any time."""

import threading
from concurrent.futures import Future

from treadle.sampling.sampler import Completion, Request, Sampler


class DecodingLoop:
    """Steps a sampler while it has work, and sleeps while it has none."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._wake = threading.Event()
        self._stopped = False

    def submit(self, request: Request) -> Future[list[Completion]]:
        """Queue a request, from any thread."""
        future = self._sampler.submit(request)
        self._wake.set()
        return future

    def run(self) -> None:
        """Decode on the calling thread, until `stop` is called or a signal's handler raises."""
        while not self._stopped:
            if not self._sampler.step():
                self._wake.wait()
                self._wake.clear()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
