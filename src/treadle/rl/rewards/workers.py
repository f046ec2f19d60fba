"""The processes that run reward functions. Run as a module, it is one of them; so it imports nothing heavy.

Only a process can be killed when it hangs, and only its main thread can use `signal.alarm`.
"""

import asyncio
import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from treadle.rl.rewards.functions import KEY, Golds, RewardCall, Verdict, check_golds, load, name_of
from treadle.runtime.background import Child, in_thread, parent, promise
from treadle.runtime.errors import InputError
from treadle.runtime.user_calls import is_async, timed_out

IMPORTING = 600  # seconds for a worker to import the rewards

Functions = Mapping[int, Callable[..., Any]]


@dataclass(frozen=True)
class Setup:
    """What a worker needs to start."""

    rewards: Mapping[int, tuple[str, Mapping[str, Any]]]  # each function's path and args, by its index
    columns: list[str]
    timeout: float
    golds: Sequence[Golds] = ()  # to check
    runs_async: bool = False  # it runs the `async` functions, and not the plain ones
    import_path: list[str] = field(default_factory=lambda: list(sys.path))


class _Process:
    """One life of a worker."""

    def __init__(self, setup: Setup) -> None:
        self.child = Child("treadle.rl.rewards.workers")
        self._indices: list[int] | None = None
        in_thread(self.child.connection.send, setup)  # a large one waits for the process to start

    def ready(self) -> list[int]:
        """Wait until it has imported the rewards. Return the indices of those that it runs."""
        if self._indices is None:
            try:
                self._indices = self.receive(IMPORTING)
            except (EOFError, OSError) as error:
                raise InputError(f"{KEY}: importing them failed: {self.end(error)}") from None
        return list(self._indices or ())

    def receive(self, timeout: float) -> Any:
        if not self.child.connection.poll(timeout):
            raise timed_out(timeout)
        if isinstance(answer := self.child.connection.recv(), InputError):
            raise answer
        return answer

    def end(self, error: Exception) -> str:
        """Kill it after `error`, and return the cause."""
        how = self.child.kill()
        return str(error) if isinstance(error, TimeoutError) else f"their process ended with {how}"


class PlainWorker:
    """Runs the plain functions, one call at a time. It is replaced if it hangs or dies."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._process = _Process(setup)
        self._closed = False

    def ready(self) -> list[int]:
        return self._process.ready()

    def ask(self, call: RewardCall) -> Verdict:
        process = self._process
        process.ready()
        try:
            process.child.connection.send(call)
            verdict: Verdict = process.receive(self._setup.timeout)
        except (EOFError, OSError) as error:
            verdict = Verdict(error=f"The rewards failed: {process.end(error)}.")
            process.child.connection.close()
            if not self._closed:
                self._process = _Process(self._setup)
        return verdict

    def close(self) -> None:
        self._closed = True
        self._process.child.kill()


class _Lost(Exception):
    """A worker has blocked or died. Any of its calls may be the cause, unless it had only one."""

    def __init__(self, cause: str, calls: int) -> None:
        super().__init__(cause)
        self.calls = calls


class _AsyncProcess(_Process):
    """One life of a worker that awaits many calls at once. It is killed if its event loop falls silent."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.failure: Exception | None = None
        self._waiting: dict[int, Future[Verdict]] = {}
        self._numbers = itertools.count()
        self._sending = threading.Lock()
        self._ending = threading.Lock()
        self.started = in_thread(self.ready)
        in_thread(self._listen, setup.timeout)

    def submit(self, call: RewardCall) -> Future[Verdict]:
        future = promise()
        with self._ending:
            if self.failure:
                future.set_exception(self.failure)
                return future
            number = next(self._numbers)
            self._waiting[number] = future
        in_thread(self._send, (number, call))  # a blocked process does not read
        return future

    def _send(self, message: tuple[int, RewardCall]) -> None:
        self.started.result()
        with self._sending:
            self.child.connection.send(message)

    def _listen(self, timeout: float) -> None:
        failure: Exception
        try:
            self.started.result()
            while True:
                if answer := self.receive(timeout):  # None is a heartbeat
                    number, verdict = answer
                    self._waiting.pop(number).set_result(verdict)
        except InputError as error:
            failure = error
        except (EOFError, OSError) as error:
            failure = _Lost(self.end(error), len(self._waiting))
        with self._ending:
            self.failure = failure
            for future in self._waiting.values():
                future.set_exception(failure)


class AsyncWorker:
    """Runs the `async` functions: all calls together, on one event loop.

    A call that blocks the loop or ends the process takes the others with it. So those are made again one at a time, in
    a spare process, where only the call that was the cause fails.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._processes = {"shared": _AsyncProcess(setup)}
        self._spare_is_free = asyncio.Lock()
        self._closed = False

    def ready(self) -> None:
        self._processes["shared"].started.result()

    async def ask(self, call: RewardCall) -> Verdict:
        try:
            return await self._ask("shared", call)
        except _Lost as lost:
            if lost.calls == 1:
                return Verdict(error=f"The rewards failed: {lost}.")
        async with self._spare_is_free:
            try:
                return await self._ask("spare", call)
            except _Lost as lost:
                return Verdict(error=f"The rewards failed: {lost}.")

    async def _ask(self, role: str, call: RewardCall) -> Verdict:
        if self._closed:
            raise _Lost("the run has ended", 1)
        process = self._processes.get(role)
        if process is None or isinstance(process.failure, _Lost):
            process = self._processes[role] = _AsyncProcess(self._setup)
        return await asyncio.wrap_future(process.submit(call))

    def close(self) -> None:
        self._closed = True
        for process in list(self._processes.values()):
            process.child.kill()


# In the worker.


def _serve(connection: Connection) -> None:
    setup: Setup = connection.recv()
    sys.path[:] = setup.import_path
    loaded = {index: load(path, args, setup.columns) for index, (path, args) in setup.rewards.items()}
    for golds in setup.golds:
        check_golds(golds)
    functions = {index: function for index, function in loaded.items() if is_async(function) == setup.runs_async}
    connection.send(list(functions))
    if setup.runs_async:
        _serve_async(connection, setup, functions)
    else:
        _serve_plain(connection, setup, functions)


def _serve_plain(connection: Connection, setup: Setup, functions: Functions) -> None:
    while True:
        call: RewardCall = connection.recv()
        verdict = Verdict()
        for index, function in functions.items():
            name = name_of(setup.rewards[index][0])
            with verdict.catching(name):
                verdict.take(index, name, function(**call.arguments_for(index, verdict)), call.count)
            if verdict.error:
                break
        connection.send(verdict)


def _serve_async(connection: Connection, setup: Setup, functions: Functions) -> None:
    loop = asyncio.new_event_loop()
    tasks: set[asyncio.Task[None]] = set()

    async def score(index: int, call: RewardCall, verdict: Verdict) -> None:
        name = name_of(setup.rewards[index][0])
        with verdict.catching(name):
            try:
                async with asyncio.timeout(setup.timeout) as limit:
                    result = await functions[index](**call.copy().arguments_for(index, verdict))
            except TimeoutError:
                if limit.expired():
                    raise timed_out(setup.timeout) from None
                raise
            except asyncio.CancelledError as error:  # of a task of the function's own: nothing cancels this one
                raise RuntimeError("it was cancelled") from error
            verdict.take(index, name, result, call.count)

    async def answer(number: int, call: RewardCall) -> None:
        verdict = Verdict()
        try:
            await asyncio.gather(*(score(index, call, verdict) for index in functions))
        except InputError as error:
            connection.send(error)
        else:
            connection.send((number, verdict))

    def receive() -> None:
        try:
            task = loop.create_task(answer(*connection.recv()))
        except (EOFError, ConnectionError):
            loop.stop()
            return
        tasks.add(task)  # the loop holds only weak references
        task.add_done_callback(tasks.discard)

    def beat() -> None:
        connection.send(None)
        loop.call_later(min(1.0, setup.timeout / 10), beat)

    loop.add_reader(connection.fileno(), receive)
    loop.call_soon(beat)
    loop.run_forever()


if __name__ == "__main__":
    trainer = parent()
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            _serve(trainer)
        except InputError as refusal:
            trainer.send(refusal)
