"""Choosing a server for each request."""

import threading
from collections import OrderedDict

from treadle.sampling.sampler import Request

MAX_EPISODES = 2**16  # that are remembered. One that is forgotten only loses its server's prefix cache.


class LoadBalancer:
    """Sends a request to its episode's server, or else to the one with the fewest completions in progress."""

    def __init__(self, servers: int) -> None:
        self._lock = threading.Lock()
        self._in_progress = [0] * servers
        self._total = [0] * servers  # it breaks ties, so that idle servers take turns
        self._episodes: OrderedDict[str, int] = OrderedDict()  # their servers, the most recently used last

    def acquire(self, request: Request) -> int:
        """Return the index of the request's server, where it counts as load until `release`."""
        with self._lock:
            loads = list(zip(self._in_progress, self._total, strict=True))
            index = loads.index(min(loads))
            if request.episode is not None:
                index = self._episodes.setdefault(request.episode, index)
                self._episodes.move_to_end(request.episode)
                if len(self._episodes) > MAX_EPISODES:
                    self._episodes.popitem(last=False)
            self._in_progress[index] += request.count
            self._total[index] += request.count
            return index

    def release(self, index: int, request: Request) -> None:
        with self._lock:
            self._in_progress[index] -= request.count
