"""The life of a worker's process: it ignores the signals that stop a run, and it ends when its parent does."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Protocol

from treadle.runtime.signals import STOPPING
from treadle.runtime.workers.connection import Connection

SERVER = "treadle.runtime.workers.server"


class Process(Protocol):
    """A process that is ready to become a worker."""

    pid: int
    connection: Connection

    def kill(self) -> str: ...


class WorkerProcess:
    """A new interpreter, and the connection to it. Unlike multiprocessing, it does not run the user's script again."""

    def __init__(self, env: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, _stop_signals_blocked():
            self._popen = _spawn(theirs.fileno(), {**os.environ, **env})
        self.connection = Connection(ours)
        self.pid = self._popen.pid

    def kill(self) -> str:
        """Kill the process and all that it has started. Return how it ended, such as "status 3" or "signal 9"."""
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        status = self._popen.wait()
        assert self._popen.stdin
        self._popen.stdin.close()
        return describe_exit(status)


def describe_exit(status: int) -> str:
    return f"signal {-status}" if status < 0 else f"status {status}"


def _spawn(descriptor: int, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start the server, which will talk over this file descriptor. Every worker's process starts here."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", SERVER, str(descriptor)],
        env=env,
        stdin=subprocess.PIPE,
        pass_fds=[descriptor],
        start_new_session=True,  # the terminal's Ctrl-C is for the trainer, which has a step to finish
    )


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals. A new process inherits the mask, which protects it until `connect_to_parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def connect_to_parent(descriptor: int) -> Connection:
    """Set this process up as a worker, and return its end of the connection."""
    end_with_parent()
    _ignore_stop_signals()
    # The descriptor itself stays open until the process has ended. If the parent saw it close any earlier, it would
    # kill the process, and report its own signal in place of the exit status.
    os.set_inheritable(descriptor, False)
    copy = os.dup(descriptor)
    os.register_at_fork(after_in_child=lambda: _point_at_nothing(descriptor, copy))  # or a child would hide the end
    return Connection(socket.socket(fileno=copy))


def _point_at_nothing(*descriptors: int) -> None:
    """Let go of what the descriptors refer to, and keep their numbers in use."""
    with open(os.devnull) as nothing:  # noqa: PTH123
        for descriptor in descriptors:
            os.dup2(nothing.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))


def _ignore_stop_signals() -> None:
    """Ignore the stop signals in this process, but not in those that it starts.

    Slurm, or a login session that ends, signals every process, and the trainer needs its workers to finish its step.
    """
    handlers = {number: signal.getsignal(number) for number in STOPPING}
    for number, handler in handlers.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)  # other programs would inherit SIG_IGN
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    os.register_at_fork(after_in_child=restore_handlers)


def end_with_parent() -> None:
    """End this process when its standard input closes. That is a pipe, which closes however the parent ends."""
    pipe = os.dup(0)
    _point_at_nothing(0)

    def watch() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(OSError):  # SIGIO ends even a process whose main thread never lets another run
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
