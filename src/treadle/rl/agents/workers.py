"""The processes that run the user's agent. They import this module, so it imports nothing heavy.

Each process plays one episode at a time. So an agent may block, set globals or environment variables, start programs or
crash, and only its own episode notices. It also keeps its HTTP client off the interpreter that decodes.
"""

import asyncio
import contextlib
import contextvars
import functools
import importlib
import inspect
import math
import os
import random
import resource
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from treadle.runtime.errors import InputError, first_line
from treadle.runtime.threads import in_thread
from treadle.runtime.user_imports import import_callable
from treadle.runtime.workers.forking import ForkServer
from treadle.runtime.workers.worker import Worker, WorkerLost

KEY = "objective.agent"
ADDRESS = "base_url"
IMPORT_TIMEOUT = 600  # seconds
FILES_PER_WORKER = 32  # in this process: two sockets, and the connections of clients that the agent has not closed


@dataclass(frozen=True)
class AgentConfig:
    """What the fork server needs to import and check the agent."""

    path: str
    columns: Collection[tuple[str, ...]]  # each set of columns that some row has
    import_path: list[str] = field(default_factory=lambda: list(sys.path))


@dataclass(frozen=True)
class Outcome:
    """How an episode ended for the agent."""

    reward: float = math.nan
    error: str | None = None


class AgentWorkers:
    """Up to `size` processes, forked as they are needed from one that has imported the agent."""

    def __init__(self, config: AgentConfig, size: int) -> None:
        """Raise InputError if the agent cannot be imported, or cannot take the rows."""
        self._config = config
        self._free = asyncio.Semaphore(size)
        self._idle: list[Worker] = []
        self._workers: set[Worker] = set()
        self._lock = threading.Lock()
        self._closed = False
        _allow_more_files(FILES_PER_WORKER * size)
        self._server = self._start_server()
        self.missing_threads = self._server.threads()  # those that the import started

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Worker]:
        """Wait for a process, first come first served. It is killed afterwards, unless `keep` was called with it."""
        async with self._free:
            worker = self._take_idle() or await self._fork()
            try:
                yield worker
            finally:
                if worker not in self._idle:
                    self._retire(worker)

    def keep(self, worker: Worker) -> None:
        """Let a process whose episode has ended well play another."""
        self._idle.append(worker)

    def close(self) -> None:
        self._closed = True
        self._server.close()
        for worker in list(self._workers):
            worker.close()

    def _take_idle(self) -> Worker | None:
        while self._idle:
            worker = self._idle.pop()
            if not worker.failure:
                return worker
            self._retire(worker)
        return None

    async def _fork(self) -> Worker:
        def retire_unused(started: Future[Worker]) -> None:
            if not started.exception():
                self._retire(started.result())

        starting = in_thread(self._start_worker)
        try:
            return await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(retire_unused)
            raise

    def _retire(self, worker: Worker) -> None:
        in_thread(worker.close).add_done_callback(lambda _: self._workers.discard(worker))

    def _start_worker(self) -> Worker:
        with self._lock:
            if self._server.worker.failure and not self._closed:
                self._server = self._start_server()
            worker = self._server.start_worker(_AgentService, self._config.path)
        self._workers.add(worker)
        return worker

    def _start_server(self) -> ForkServer:
        # A client would send its calls to the user's proxy, which cannot reach this machine's loopback.
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        exempt = exempt if exempt == "*" else ",".join(filter(None, [exempt, "127.0.0.1"]))
        env = {"no_proxy": exempt, "NO_PROXY": exempt}
        server = ForkServer(_preload, self._config, start_timeout=IMPORT_TIMEOUT, env=env)
        try:
            server.worker.started.result()
        except WorkerLost as lost:
            raise InputError(f"{KEY}: importing it failed: {first_line(lost)}") from None
        except BaseException:
            server.close()
            raise
        return server


def _allow_more_files(count: int) -> None:
    """Make room for this many open files beyond the usual 1,024, as far as the system's hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + count if hard == resource.RLIM_INFINITY else min(1024 + count, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@functools.cache
def _load(path: str) -> Callable[..., Any]:
    """Import the agent once, so that an edit of its file does not reach a run that is under way."""
    agent: Callable[..., Any] = import_callable(path, KEY)
    return agent


def _preload(config: AgentConfig) -> None:
    """Import the agent in the fork server, and check that it can be called with every row."""
    sys.path[:] = config.import_path  # so that its imports find what they would in the trainer
    agent = _load(config.path)
    for columns in config.columns:
        _check_signature(agent, config.path.rpartition(":")[2], columns)
    if "openai" in sys.modules:  # its client imports these on the first call, which each process would pay for
        with contextlib.suppress(ImportError):
            importlib.import_module("openai.resources.chat")


def _check_signature(agent: Callable[..., Any], name: str, columns: tuple[str, ...]) -> None:
    if ADDRESS in columns:
        raise InputError(f"{KEY}: the rows have a column named {ADDRESS}, which is the episode's address; rename it")
    if inspect.isgeneratorfunction(agent) or inspect.isasyncgenfunction(agent):
        raise InputError(f"{KEY}: {name} is a generator; it must return the episode's reward")
    try:
        call = _bound(agent, "", dict.fromkeys(columns))
        inspect.signature(agent).bind(*call.args, **call.keywords)
    except TypeError as error:
        raise InputError(
            f"{KEY}: {name} cannot be called: {error}. Define it as {name}({ADDRESS}, **row); "
            f"a row has the columns: {', '.join(columns) or 'none'}"
        ) from None


def _bound(agent: Callable[..., Any], base_url: str, row: Mapping[str, Any]) -> functools.partial[Any]:
    """Bind the agent's arguments. The address goes to the parameter `base_url`, or else to the first one."""
    parameter = inspect.signature(agent).parameters.get(ADDRESS)
    if parameter and parameter.kind is not parameter.POSITIONAL_ONLY:
        return functools.partial(agent, **{ADDRESS: base_url}, **row)
    return functools.partial(agent, base_url, **row)


class _AgentService:
    """The object in an agent's process. Its episodes share one event loop, as a global `async` client needs."""

    def __init__(self, path: str) -> None:
        self._agent = _load(path)
        self._runner = asyncio.Runner()

    def play(self, base_url: str, row: Mapping[str, Any], seed: int) -> Outcome:
        try:
            _seed_generators(seed)
            returned = _bound(self._agent, base_url, row)()
            if inspect.isawaitable(returned):
                returned = self._runner.run(_awaited(returned), context=contextvars.copy_context())
            return _outcome_of(returned)
        except BaseException as error:
            how = f"called sys.exit({error.code!r})" if isinstance(error, SystemExit) else "failed"
            return Outcome(error=f"The agent {how}:\n{traceback.format_exc().rstrip()}")
        finally:
            with contextlib.suppress(Exception):  # the agent may have closed it, or put anything in its place
                sys.stdout.flush()


def _seed_generators(seed: int) -> None:
    """Seed the global generators, from which all forked processes would otherwise draw the same numbers."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _outcome_of(returned: Any) -> Outcome:
    if returned is None:
        return Outcome()
    with contextlib.suppress(TypeError, ValueError, AttributeError, OverflowError, RuntimeError):
        if not isinstance(returned, str) and not math.isinf(reward := float(returned.__float__())):
            return Outcome(reward)
    return Outcome(error=f"The agent must return a finite number or None, not {returned!r:.80}.")
