"""Threads and helper processes that never keep treadle from ending, and never outlive it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from treadle.runtime.signals import STOPPING

T = TypeVar("T")


def promise() -> Future[Any]:
    """A future that cannot be cancelled, so its result can always be set."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def in_thread(work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Unlike an executor's, the thread is not waited for at exit."""
    future: Future[T] = promise()

    def run() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Child:
    """`python -m module`, which calls `parent`. Unlike multiprocessing, it does not run the caller's script again."""

    def __init__(self, module: str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs, _stop_signals_blocked():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                env={**os.environ, **(env or {})},
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # the terminal's Ctrl-C is for the trainer, which has a step to finish
            )
        self.connection = Connection(ours.detach())

    def kill(self) -> str:
        """With all that it has started. Returns how it ended."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()
        return f"signal {-status}" if status < 0 else f"status {status}"


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A new process inherits the mask, which protects it during its imports, until it calls `parent`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def parent() -> Connection:
    """Set this process up as a `Child`, and return its end of the connection."""
    end_with_parent()
    # Slurm, or a login session that ends, signals every process, and the trainer needs this one to finish its step.
    # A handler and not SIG_IGN, which the programs that a reward starts would inherit.
    handlers = {number: signal.getsignal(number) for number in STOPPING}
    for number, handler in handlers.items():
        if handler is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    os.register_at_fork(after_in_child=restore_handlers)
    # The descriptor itself stays open until the process has ended. If the parent saw it close any earlier, it would
    # kill the process, and report its own signal in place of the exit status.
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return Connection(os.dup(descriptor))


def end_with_parent() -> None:
    """Standard input is a pipe that closes when the parent ends, also if it is killed."""
    pipe = os.dup(0)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.suppress(OSError):  # SIGIO ends even a process whose main thread never lets another run
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)
