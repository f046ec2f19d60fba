"""The handle on a worker process. Data preparation, rewards, agents, the sampler and trackers all run in these."""

import contextlib
import functools
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from treadle.runtime.errors import TreadleError
from treadle.runtime.threads import in_thread
from treadle.runtime.workers.connection import encode
from treadle.runtime.workers.messages import START, Call, Cancel, Reply
from treadle.runtime.workers.process import Process, WorkerProcess

TIMEOUT_POLL = 0.25  # seconds between checks for an overdue call


class WorkerLost(TreadleError):
    """A worker's process has ended, or was killed for not answering in time."""

    def __init__(self, cause: str, calls: int = 0, starting: bool = False) -> None:
        super().__init__(cause)
        self.calls = calls  # that were unanswered. Any of them may be the cause
        self.starting = starting  # it was lost before its object had been built, so no call is the cause


@dataclass(frozen=True)
class _Pending:
    future: Future[Any]
    timeout: float
    sent_at: float


class Worker:
    """The object `factory(*args)` in a process of its own. Calls of its methods return futures.

    If the object has an `async` method, all calls run together on an event loop, and can be cancelled. Otherwise they
    run one at a time, in order. The process imports only the factory's module, and what the arguments need.
    """

    def __init__(
        self,
        factory: Callable[..., object],
        *args: Any,
        start_timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        process: Process | None = None,
    ) -> None:
        """The process is a new interpreter with `env` added to its environment, unless one is given."""
        self.failure: Exception | None = None  # why it has ended. All later calls fail with this
        self._pending: dict[int, _Pending] = {}  # by number, oldest first
        self._numbers = itertools.count(START)
        self._heard_at = -math.inf  # when its last message came
        self._lock = threading.RLock()  # re-entrant, since a finalizer may call `close` on any thread
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(encode(sys.path))
        self._outbox.put(encode(factory))  # sent first, so that its imports overlap the pickling of the arguments
        self._process = process or WorkerProcess(env or {})
        self.pid = self._process.pid
        in_thread(self._send_all)
        try:
            self.started: Future[None] = self.call("__init__", *args, timeout=start_timeout)
        except BaseException:
            self.close()
            raise
        finally:
            in_thread(self._receive_all)

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Future[Any]:
        """Start a call, from any thread and without waiting. The future gets the method's result or its exception.

        If the worker is silent for `timeout` seconds while this is its oldest call, it is killed, and all its calls
        fail with WorkerLost. So a plain method has that long to return, once its turn has come. An `async` one may take
        any time, but must not block the event loop for that long.
        """
        future: Future[Any] = Future()
        with self._lock:
            number = next(self._numbers)
            encoded = encode(Call(number, method, args, timeout))
            if self.failure:
                future.set_exception(self.failure)
                return future
            self._outbox.put(encoded)
            self._pending[number] = _Pending(future, timeout or math.inf, time.monotonic())
        future.add_done_callback(functools.partial(self._forward_cancellation, number))
        return future

    def close(self, failure: Exception | None = None) -> None:
        """Kill the process and all that it has started. Unanswered calls fail with `failure`, or with WorkerLost."""
        with self._lock:
            self.failure = self.failure or failure or WorkerLost("the worker was closed")
            unanswered = list(self._pending.values())
            self._pending.clear()
        self._process.kill()
        for pending in unanswered:
            if pending.future.set_running_or_notify_cancel():
                pending.future.set_exception(self.failure)

    def _forward_cancellation(self, number: int, future: Future[Any]) -> None:
        if future.cancelled():
            self._outbox.put(encode(Cancel(number)))

    def _send_all(self) -> None:
        """Send the outbox. This has a thread of its own, because a busy or hung worker does not read."""
        with contextlib.closing(self._process.connection) as connection:
            while encoded := self._outbox.get():
                with contextlib.suppress(OSError):  # the receiving thread finds out why
                    connection.send(encoded)
                del encoded  # it may be a large chunk of weights

    def _receive_all(self) -> None:
        """Hand out the replies until the worker is lost, and then fail the calls that are left."""
        try:
            while not self.failure:
                self._receive()
        except Exception as error:
            self.close(error)
        finally:
            self._outbox.put(None)

    def _receive(self) -> None:
        """Handle the next message, if one comes soon. Raise WorkerLost if the process is gone or overdue."""
        connection = self._process.connection
        # Checked before the poll, so that a reply is not missed if it is this process that was held up, as by Ctrl-Z.
        expired = self._expired_timeout()
        try:
            message = connection.receive() if connection.poll(0 if expired else TIMEOUT_POLL) else None
        except (EOFError, OSError):
            raise self._lost(f"the worker process ended with {self._process.kill()}") from None
        if message:
            self._heard_at = time.monotonic()
        elif expired:
            raise self._lost(f"no result after {expired:g} seconds")
        if isinstance(message, Reply):
            self._resolve(message)

    def _lost(self, cause: str) -> WorkerLost:
        return WorkerLost(cause, len(self._pending), starting=START in self._pending)

    def _expired_timeout(self) -> float | None:
        """Return the oldest call's time-out, if the worker has been silent for longer than that."""
        with self._lock:
            oldest = next(iter(self._pending.values()), None)
        if oldest and time.monotonic() > max(self._heard_at, oldest.sent_at) + oldest.timeout:
            return oldest.timeout
        return None

    def _resolve(self, reply: Reply) -> None:
        if reply.failure and reply.number == START:
            raise reply.failure.exception()
        with self._lock:
            pending = self._pending.pop(reply.number, None)
        if pending is None or not pending.future.set_running_or_notify_cancel():
            return
        if reply.failure:
            pending.future.set_exception(reply.failure.exception())
        else:
            pending.future.set_result(reply.result)
