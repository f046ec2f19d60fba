"""Keeping the servers' LoRA adapter up to date. Each version has a new name, so nothing is paused."""

import contextlib
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from treadle.models.weights.source_model import SourceModel
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.sampling.vllm.server import ErrorStatus, Server, on_each, try_each
from treadle.sampling.vllm.transfer.folder import WeightsFolder
from treadle.sampling.vllm.transfer.tensors import Chunks, write_adapter


class AdapterSync:
    """Loads each version of the adapter on all servers, and unloads the older ones once no request uses them."""

    description = "the adapter goes through a folder"

    def __init__(self, servers: Sequence[Server], recipe: Recipe, source: SourceModel, folder: WeightsFolder) -> None:
        self._servers = servers
        self._recipe = recipe
        self._source = source
        self._folder = folder
        self._run = f"treadle-{secrets.token_hex(4)}"  # a server caches by name and path, so neither is used twice
        self._sends = 0
        self._lock = threading.Lock()
        self._current = ""  # the newest adapter that every server has
        self._requests = Counter[str]()  # in progress, for each adapter that a server may have

    @contextlib.contextmanager
    def serving(self, server: Server) -> Iterator[str]:
        """Yield the model name for a request, and keep that adapter loaded meanwhile."""
        with self._lock:
            name = self._current
            self._requests[name] += 1
        try:
            yield name or server.model
        finally:
            with self._lock:
                self._requests[name] -= 1

    def is_loaded(self, server: Server) -> bool:
        """Return whether the server still has what it was last sent."""
        return not self._current or any(model.get("id") == self._current for model in server.models())

    def send(self, chunks: Chunks, version: int) -> None:
        self._sends += 1
        name = f"{self._run}-{version}-{self._sends}"
        path = self._folder.write(name, lambda folder: write_adapter(folder, chunks, self._source, self._recipe))
        with self._lock:
            self._requests[name] = 0  # so it is unloaded later, even if only some servers take it
        body = {"lora_name": name, "lora_path": str(path)}
        try:
            on_each(self._servers, lambda server: server.call("/v1/load_lora_adapter", body))
        except ErrorStatus as error:
            if error.status != 404 or self._sends > 1:
                raise
            raise InputError(
                f"sampler.url: {error}. Start the server with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
                "or set sampler.adapters: false"
            ) from None
        with self._lock:
            self._current = name
            idle = [other for other, requests in self._requests.items() if other != name and not requests]
        for other in idle:
            self._unload(other)

    def _unload(self, name: str) -> None:
        """Remove an adapter from the servers that have it, and delete its folder."""
        with self._lock:
            del self._requests[name]
        if name:
            body = {"lora_name": name}
            try_each(self._servers, lambda server: server.call("/v1/unload_lora_adapter", body, server.short_timeout))
            self._folder.delete(name)

    def close(self) -> None:
        with self._lock:
            names = list(self._requests)
        for name in names:
            self._unload(name)
        self._folder.delete()
