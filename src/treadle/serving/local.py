"""Serving a model of this process: HTTP on the background event loop, and decoding on the caller's thread."""

import asyncio
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from treadle.data.media.loader import MediaLoader
from treadle.parallel import devices
from treadle.runtime import event_loop
from treadle.runtime.errors import InputError
from treadle.sampling.decoding_loop import DecodingLoop
from treadle.sampling.engine.scheduler import Engine
from treadle.sampling.prompted_model import PromptedModel
from treadle.sampling.sampler import Request, Sampler
from treadle.serving.app import create_app
from treadle.serving.calls import Call
from treadle.serving.handler import Handler
from treadle.serving.limits import Limits
from treadle.serving.media import MediaSources, Spool
from treadle.serving.options import ServerOptions
from treadle.serving.served_model import ServedModel
from treadle.serving.server import Server

# The KV cache's share of the memory that the weights leave. An accelerator needs the rest for activations and logits,
# and a laptop for its other programs.
ACCELERATOR_CACHE_SHARE = 0.7
HOST_CACHE_SHARE = 0.25


@dataclass(frozen=True)
class LocalServer:
    """A server that takes requests. They are answered while `decoding.run` runs."""

    url: str
    model: ServedModel
    decoding: DecodingLoop


class _LocalHandler(Handler):
    def __init__(self, model: ServedModel, decoding: DecodingLoop, loader: MediaLoader) -> None:
        super().__init__(model, lambda request: asyncio.wrap_future(decoding.submit(request)))
        self._loader = loader

    async def prepare(self, call: Call) -> Request:
        """Also decode the media now, so that the decoding thread finds them ready."""
        request = await super().prepare(call)
        for media in request.media:
            await asyncio.to_thread(self._loader, media)
        return request


@contextmanager
def local_server(
    loaded: PromptedModel, name: str, listener: socket.socket, options: ServerOptions
) -> Iterator[LocalServer]:
    """Serve the model on a socket. At the end, the requests that are still open lose their connections."""
    max_length = options.max_length or loaded.max_length or loaded.encoder.max_length
    if loaded.max_length and max_length > loaded.max_length:
        raise InputError(f"--max-length: this model takes at most {loaded.max_length:,} tokens")
    cache_bytes = options.cache_mb << 20 if options.cache_mb else _default_cache_bytes(loaded)
    with (
        devices.working_on(loaded.device, deterministic=False),
        tempfile.TemporaryDirectory(prefix="treadle-") as spool,
    ):
        engine = loaded.engine(options.slots, max_length, cache_bytes)
        length_setting = "--max-length" if options.max_length else None
        if isinstance(engine, Engine) and engine.max_length < max_length:
            max_length = engine.max_length
            length_setting = "--cache-mb"
        model = ServedModel(
            loaded.encoder,
            max_length,
            name,
            loaded.prompting,
            Limits(requests=options.max_requests),
            MediaSources(options.media_dir, options.media_hosts, Spool(Path(spool))),
            mask=loaded.blocks.mask if loaded.blocks else None,
            length_setting=length_setting,
        )
        decoding = DecodingLoop(engine)
        handler = _LocalHandler(model, decoding, loaded.loader)
        app = create_app({"": handler}.get, options.api_key, lambda: _load_of(engine))
        server = event_loop.submit(Server.start(app, listener)).result()
        try:
            yield LocalServer(server.url, model, decoding)
        finally:
            event_loop.submit(server.close()).result()


def _load_of(engine: Sampler) -> dict[str, int]:
    return asdict(engine.stats()) if isinstance(engine, Engine) else {}


def _default_cache_bytes(loaded: PromptedModel) -> int:
    weights = sum(tensor.nbytes for tensor in (*loaded.model.parameters(), *loaded.model.buffers()))
    share = ACCELERATOR_CACHE_SHARE if loaded.device.type in ("cuda", "npu") else HOST_CACHE_SHARE
    return max(int(share * (devices.memory(loaded.device, 1) - weights)), 1)
