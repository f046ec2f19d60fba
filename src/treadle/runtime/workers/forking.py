"""Workers that are forked from another worker, so that many of them share one slow import and its memory."""

import contextlib
import gc
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from treadle.runtime.workers.connection import Connection
from treadle.runtime.workers.process import connect_to_parent, describe_exit
from treadle.runtime.workers.server import serve
from treadle.runtime.workers.worker import Worker, WorkerLost


class ForkServer:
    """A worker that calls `preload(*args)`, and then does nothing but fork."""

    def __init__(
        self,
        preload: Callable[..., object],
        *args: Any,
        start_timeout: float | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.worker = Worker(_ForkService, preload, args, start_timeout=start_timeout, env=env)

    def start_worker(self, factory: Callable[..., object], *args: Any) -> Worker:
        """Return a worker like any other, in a copy of the server's process. This waits for the fork."""
        return Worker(factory, *args, process=_ForkedProcess(self.worker))

    def close(self) -> None:
        self.worker.close()


class _ForkedProcess:
    """A child of the fork server, which stands for a `WorkerProcess`."""

    def __init__(self, server: Worker) -> None:
        self._server = server
        self._status: str | None = None
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            address = str(Path(folder, "fork"))
            listener.bind(address)
            listener.listen()
            self.pid: int = server.call("fork", address).result()
            self._lifeline, _ = listener.accept()
            self.connection = Connection(listener.accept()[0])

    def kill(self) -> str:
        """Kill the process and all that it has started. Return how it ended."""
        if self._status is None:
            self._status = "an unknown status"
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()  # this ends a process that has no group of its own yet
            with contextlib.suppress(WorkerLost, ChildProcessError):
                self._status = describe_exit(self._server.call("reap", self.pid).result())
        return self._status


class _ForkService:
    """The object in the fork server."""

    def __init__(self, preload: Callable[..., object], args: tuple[Any, ...]) -> None:
        preload(*args)
        gc.freeze()  # a collection in a child would write to every object, and so copy its page

    def fork(self, address: str) -> int:
        """Start a worker that is connected to `address` twice, for its lifeline and its calls. Return its id."""
        with socket.socket(socket.AF_UNIX) as lifeline, socket.socket(socket.AF_UNIX) as calls:
            for stream in (lifeline, calls):
                stream.setblocking(True)
                stream.connect(address)
            _flush()
            if pid := os.fork():
                return pid
            _serve_as_child(lifeline, calls)

    def reap(self, pid: int) -> int:
        """Return the exit code of a worker that was killed. Until now, no other process could get its id."""
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve_as_child(lifeline: socket.socket, calls: socket.socket) -> NoReturn:
    try:
        os.setsid()
        os.dup2(lifeline.fileno(), 0)
        with contextlib.suppress(EOFError, ConnectionError):
            serve(connect_to_parent(calls.fileno()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # it must never return into the server's loop


def _flush() -> None:
    """Write what is buffered, or each child would write it again."""
    sys.stdout.flush()
    sys.stderr.flush()
