"""The program that every worker runs: it builds one object, and answers calls of its methods on the main thread."""

import asyncio
import contextlib
import functools
import inspect
import math
import sys
from typing import Any

from treadle.runtime.workers.connection import Connection, encode
from treadle.runtime.workers.messages import (
    START,
    Call,
    Cancel,
    Failure,
    Heartbeat,
    Reply,
    answer,
    send_reply,
)
from treadle.runtime.workers.process import connect_to_parent

HEARTBEAT = 0.25  # seconds between heartbeats, unless a time-out is so short that it needs more of them


def serve(connection: Connection) -> None:
    """Build the object that the parent asks for, and answer its calls until it disconnects."""
    # The parent's folders come last, so that a torch.py in the user's folder does not stand in for the real one.
    sys.path.extend([folder for folder in connection.receive() if folder not in sys.path])
    try:
        factory = connection.receive()
        service = factory(*connection.receive().args)
    except Exception as error:
        send_reply(connection, Reply(START, failure=Failure.of(error)))
        return
    send_reply(connection, Reply(START))
    if inspect.getmembers(type(service), inspect.iscoroutinefunction):
        _AsyncServer(connection, service).run()
    else:
        _serve_in_order(connection, service)


def _serve_in_order(connection: Connection, service: object) -> None:
    """Answer one call at a time. No event loop runs, so the user's code may start its own."""
    while True:
        message = connection.receive()
        if isinstance(message, Call):  # a Cancel comes after its call, which has ended by then
            send_reply(connection, answer(service, message))


class _AsyncServer:
    """Runs all calls together on one event loop, and sends heartbeats while any of them is under way."""

    def __init__(self, connection: Connection, service: object) -> None:
        self._connection = connection
        self._service = service
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._interval = math.inf  # seconds between heartbeats
        self._next_heartbeat: asyncio.TimerHandle | None = None

    def run(self) -> None:
        self._loop.add_reader(self._connection.socket, self._receive)
        self._loop.run_forever()

    def _receive(self) -> None:
        try:
            while self._connection.poll():
                message = self._connection.receive()
                if isinstance(message, Call):
                    self._start(message)
                elif isinstance(message, Cancel) and message.number in self._tasks:
                    self._tasks[message.number].cancel()
        except (EOFError, ConnectionError):
            self._loop.stop()
        except Exception as error:  # the loop would only log it, and the call would never get a reply
            raise SystemExit(Failure.of(error).traceback) from error

    def _start(self, call: Call) -> None:
        task = self._loop.create_task(self._run(call))
        task.add_done_callback(functools.partial(self._reply, call.number))
        self._tasks[call.number] = task
        interval = min(HEARTBEAT, call.timeout / 10) if call.timeout else math.inf
        if interval < self._interval:
            self._interval = interval
            self._schedule_heartbeat()

    async def _run(self, call: Call) -> Any:
        result = getattr(self._service, call.method)(*call.args)
        return await result if inspect.isawaitable(result) else result

    def _reply(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._tasks[number]
        try:
            reply = Reply(number, task.result())
        except (Exception, asyncio.CancelledError) as error:
            reply = Reply(number, failure=Failure.of(error))
        send_reply(self._connection, reply)

    def _schedule_heartbeat(self) -> None:
        if self._next_heartbeat:
            self._next_heartbeat.cancel()
        self._next_heartbeat = self._loop.call_later(self._interval, self._send_heartbeat)

    def _send_heartbeat(self) -> None:
        if self._tasks:
            self._connection.send(encode(Heartbeat()))
            self._schedule_heartbeat()
        else:
            self._interval = math.inf


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(connect_to_parent(int(sys.argv[1])))
