"""Decoding images and clips ahead of the packs that need them."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from treadle.data.media.processor import MediaProcessor, ProcessedMedia
from treadle.data.sample import Media
from treadle.data.workers import DataWorkers
from treadle.runtime.errors import InputError
from treadle.runtime.threads import in_thread
from treadle.runtime.workers.worker import WorkerLost

CACHED_TOKENS = 16_384  # of decoded media. Each token stands for 20 to 50 kB


class MediaLoader:
    """Decodes images and clips ahead of the packs that need them, and caches the latest few."""

    def __init__(self, processor: MediaProcessor, workers: DataWorkers | None = None) -> None:
        """The state of the `workers` must have the same processor. Without them, nothing is decoded ahead."""
        self.processor = processor
        self.workers = workers
        self._cache: OrderedDict[tuple[str, str], tuple[int, Future[ProcessedMedia]]] = OrderedDict()
        self._lock = threading.Lock()

    def prefetch(self, upcoming: Iterable[Media]) -> None:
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
