"""Running the application with uvicorn, on an event loop that is already there."""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Iterator
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp

from treadle.runtime.errors import InputError
from treadle.runtime.terminal import printable

BACKLOG = 2048
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that none sends on one that is closing


def listen(host: str, port: int) -> socket.socket:
    """Take a port, or with 0 any free one. Clients that connect wait until a server starts on it."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, _, protocol, _, address = min(addresses, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use; give another with --port, or 0 for any free one") from None
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on {printable(host)}, port {port}: {reason}") from None
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, listener.detach())


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by a connection and its last request

    async def on_tick(self, counter: int) -> bool:
        """Drop the connections that have had no request in progress for `IDLE_SECONDS`.

        uvicorn's own time-out starts only after an answer, ends at the next byte, and waits for the client to read.
        """
        now = time.monotonic()
        connections: set[Any] = self.server_state.connections
        idle = [(connection, connection.cycle) for connection in connections if _is_idle(connection)]
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        for (connection, _), since in self._idle_since.items():
            if now - since > IDLE_SECONDS:
                connection.transport.abort()
        return await super().on_tick(counter)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to the program that this server is part of."""
        yield


def _is_idle(connection: Any) -> bool:
    return bool(not connection.cycle or connection.cycle.response_complete or connection.transport.is_closing())


class Server:
    """A running HTTP server. It handles no signal, and logs only failures."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)
        self._serving = asyncio.ensure_future(self._uvicorn.serve([listener]))

    @classmethod
    async def start(cls, app: ASGIApp, listener: socket.socket) -> Self:
        """Serve on the running loop, from a socket of `listen`. The server closes that socket when it ends."""
        server = cls(app, listener)
        while not server._uvicorn.started:
            if server._serving.done():
                server._serving.result()
            await asyncio.sleep(0)
        return server

    async def close(self) -> None:
        """Take no more requests. Those that are open lose their connections, which cancels them."""
        self._uvicorn.should_exit = True
        while not self._serving.done():
            for connection in list(self._uvicorn.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self._serving], timeout=0.1)
        self._serving.result()
