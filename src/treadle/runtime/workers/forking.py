"""Workers that are forked from another worker, so that many of them share one slow import and its memory."""

import contextlib
import fcntl
import gc
import os
import signal
import socket
import stat
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from treadle.runtime.workers.connection import Connection
from treadle.runtime.workers.process import connect_to_parent, describe_exit
from treadle.runtime.workers.server import serve
from treadle.runtime.workers.worker import Worker, WorkerLost

FORK_SAFE_ENV = {
    "OMP_NUM_THREADS": "1",  # once OpenMP has started threads, a forked process waits for them forever
    "MKL_NUM_THREADS": "1",  # torch reads this one too
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or `torch.cuda.is_available()` would bar every fork from CUDA
}


class ForkServer:
    """A worker that calls `preload(*args)`, and then does nothing but fork."""

    def __init__(
        self,
        preload: Callable[..., object],
        *args: Any,
        start_timeout: float | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        env = {**FORK_SAFE_ENV, **(env or {})}
        self.worker = Worker(_ForkService, preload, args, start_timeout=start_timeout, env=env)

    def threads(self) -> list[str]:
        """Wait for `preload`, and return the names of the threads that it left running. No fork has them."""
        names: list[str] = self.worker.call("threads").result()
        return names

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
        before = threading.enumerate()
        preload(*args)
        self._threads = [thread.name for thread in threading.enumerate() if thread not in before]
        gc.freeze()  # a collection in a child would write to every object, and so copy its page

    def threads(self) -> list[str]:
        return self._threads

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
        _unshare_descriptors(keep=(0, 1, 2, lifeline.fileno(), calls.fileno()))
        with contextlib.suppress(EOFError, ConnectionError):
            serve(connect_to_parent(calls.fileno()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # it must never return into the server's loop


def _unshare_descriptors(keep: Collection[int]) -> None:
    """Keep this process from reading what is meant for another fork, through a file or a connection of `preload`'s."""
    for descriptor in {int(path.name) for path in Path("/dev/fd").iterdir()}.difference(keep):
        with contextlib.suppress(OSError):  # such as the listing's own descriptor, or a socket without a peer
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISSOCK(mode):
                _disconnect(descriptor)
            elif stat.S_ISREG(mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                _reopen(descriptor)


def _disconnect(descriptor: int) -> None:
    """Make a connection look as if its server had closed it. A client with a pool then opens another."""
    is_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as inherited:
        os.set_blocking(descriptor, is_blocking)  # a default time-out has just changed that
        if inherited.type != socket.SOCK_STREAM or not inherited.getpeername():  # a socket pair has no name
            return
    ours, theirs = socket.socketpair()
    with ours, theirs:
        os.dup2(ours.fileno(), descriptor, inheritable=False)


def _reopen(descriptor: int) -> None:
    """Give this process its own position in a file."""
    with Path(f"/dev/fd/{descriptor}").open("rb", buffering=0) as file:
        file.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
        os.dup2(file.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))


def _flush() -> None:
    """Write what is buffered, or each child would write it again."""
    sys.stdout.flush()
    sys.stderr.flush()
