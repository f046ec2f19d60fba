"""The workers that run reward functions. They import this module, so it imports nothing heavy.

Rewards get processes because only a process can be killed when it hangs, and only its main thread can use
`signal.alarm`.
"""

import asyncio
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from treadle.rl.rewards.functions import KEY, GoldSample, RewardCall, RewardResult, check_golds, load_reward, name_of
from treadle.runtime.errors import InputError, first_line
from treadle.runtime.timed_calls import is_async, timed_out
from treadle.runtime.workers.pool import WorkerPool
from treadle.runtime.workers.worker import Worker, WorkerLost

IMPORT_TIMEOUT = 600  # seconds for a worker to import the rewards


@dataclass(frozen=True)
class RewardWorkerConfig:
    """What a reward worker needs to start."""

    rewards: Mapping[int, tuple[str, Mapping[str, Any]]]  # each function's path and args, by its index
    columns: list[str]
    timeout: float
    golds: Sequence[GoldSample] = ()  # to check
    import_path: list[str] = field(default_factory=lambda: list(sys.path))


class PlainRewardWorkers:
    """A pool that runs the plain functions, with one call at a time in each worker."""

    def __init__(self, config: RewardWorkerConfig, size: int) -> None:
        self._timeout = config.timeout
        self._pool = WorkerPool(functools.partial(Worker, _PlainService, config, start_timeout=IMPORT_TIMEOUT), size)

    def start(self) -> list[int]:
        """Import the rewards in every worker. Return the indices of those that are plain functions."""

        def start_all() -> Future[list[int]]:
            self._pool.start_all()
            return self._pool.call("indices")

        return _imported(start_all)

    async def score(self, call: RewardCall) -> RewardResult:
        try:
            return await asyncio.wrap_future(self._pool.call("score", call, timeout=self._timeout))
        except WorkerLost as lost:
            return _lost_result(lost)

    def close(self) -> None:
        self._pool.close()


class AsyncRewardWorkers:
    """Runs the `async` functions: all calls together, on one worker's event loop.

    A call that blocks the loop or ends the process takes the others with it. So those are made again one at a time, in
    a spare worker, where only the call that was the cause fails.
    """

    def __init__(self, config: RewardWorkerConfig) -> None:
        self._timeout = config.timeout
        self._start_worker = functools.partial(Worker, _AsyncService, config, start_timeout=IMPORT_TIMEOUT)
        self._shared = self._start_worker()
        self._spare = WorkerPool(self._start_worker, 1)
        self._closed = False

    def start(self) -> list[int]:
        """Wait for the rewards to be imported. Return the indices of those that are `async`."""
        return _imported(lambda: self._shared.call("indices"))

    async def score(self, call: RewardCall) -> RewardResult:
        if self._shared.failure and not self._closed:
            self._shared = self._start_worker()
        try:
            return await asyncio.wrap_future(self._shared.call("score", call, timeout=self._timeout))
        except WorkerLost as lost:
            if lost.starting or lost.calls == 1 or self._closed:
                return _lost_result(lost)
        try:
            return await asyncio.wrap_future(self._spare.call("score", call, timeout=self._timeout))
        except WorkerLost as lost:
            return _lost_result(lost)

    def close(self) -> None:
        self._closed = True
        self._shared.close()
        self._spare.close()


def _imported(start: Callable[[], Future[list[int]]]) -> list[int]:
    """Return the result of a worker's first call. Whatever stops it from starting is an InputError."""
    try:
        return start().result()
    except InputError:
        raise
    except Exception as error:
        raise _import_error(error) from None


def _import_error(cause: Exception) -> InputError:
    return InputError(f"{KEY}: importing them failed: {first_line(cause)}")


def _lost_result(lost: WorkerLost) -> RewardResult:
    """Return the result of a call whose worker was lost. If that was still importing the rewards, stop the run."""
    if lost.starting:
        raise _import_error(lost) from None
    return RewardResult(error=f"The rewards failed: {lost}.")


class _RewardService:
    """The object in a reward worker. It loads all the rewards, and keeps either the plain or the `async` ones."""

    runs_async: bool

    def __init__(self, config: RewardWorkerConfig) -> None:
        sys.path[:] = config.import_path  # so that a reward's imports find what they would in the trainer
        self.timeout = config.timeout
        self.names = {index: name_of(path) for index, (path, _) in config.rewards.items()}
        loaded = {index: load_reward(path, args, config.columns) for index, (path, args) in config.rewards.items()}
        self.functions = {index: found for index, found in loaded.items() if is_async(found) == self.runs_async}
        for golds in config.golds:
            check_golds(golds)

    def indices(self) -> list[int]:
        return list(self.functions)


class _PlainService(_RewardService):
    runs_async = False

    def score(self, call: RewardCall) -> RewardResult:
        result = RewardResult()
        for index, function in self.functions.items():
            with result.catching(self.names[index]):
                returned = function(**call.arguments_for(index, result))
                result.record(index, self.names[index], returned, call.count)
            if result.error:
                break
        return result


class _AsyncService(_RewardService):
    runs_async = True

    async def score(self, call: RewardCall) -> RewardResult:
        result = RewardResult()
        await asyncio.gather(*(self._score_one(index, call, result) for index in self.functions))
        return result

    async def _score_one(self, index: int, call: RewardCall, result: RewardResult) -> None:
        with result.catching(self.names[index]):
            try:
                async with asyncio.timeout(self.timeout) as limit:
                    returned = await self.functions[index](**call.copy().arguments_for(index, result))
            except TimeoutError:
                if limit.expired():
                    raise timed_out(self.timeout) from None
                raise
            except asyncio.CancelledError as error:  # perhaps a task that the function itself had started
                raise RuntimeError("it was cancelled") from error
            result.record(index, self.names[index], returned, call.count)
