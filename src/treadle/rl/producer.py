"""Prompts -> sampler -> rewards, on an event loop in the background. Only rank 0 has one, and it knows of no other."""

import asyncio
import concurrent.futures
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from treadle.data.formats.prompt_rows import Prompt
from treadle.rl.rewards.scoring import Rewards, Scored
from treadle.rl.rollouts import Episode, RolloutRunner, seed_of
from treadle.runtime.background import in_thread
from treadle.runtime.errors import Stopped, TreadleError
from treadle.sampling.sampler import Completion, Request, RequestFailed, SamplerLost, SyncedSampler

T = TypeVar("T")

TRIES = 3  # after the first
BACK_OFF = 1.0  # seconds before the first of them, and twice as long before each next one
STOP_PATIENCE = 10.0  # seconds for which groups are still awaited after a signal to stop


class Interrupted(Stopped, Exception):
    """A signal has ended the wait for rollouts.

    The weights are still those of the last step, so this is an Exception too: the loop saves that step on any error.
    """


@dataclass(frozen=True)
class Ticket:
    name: object  # a number in training
    prompt: Prompt
    context: Sequence[int]
    count: int


@dataclass(frozen=True)
class Group:
    ticket: Ticket
    version: int  # the oldest that may have made any of its tokens
    episodes: list[Episode]
    scored: Scored


class Producer:
    def __init__(
        self,
        sampler: SyncedSampler,
        runner: RolloutRunner,
        rewards: Rewards,
        seed: int,
        total: int,
        say: Callable[[str], None],
    ) -> None:
        self.sampler = sampler
        self.runner = runner
        self.rewards = rewards
        self.seed = seed
        self.total = total
        self.say = say
        self.version = self.step = 0  # of the sampler's weights, and the trainer's
        self.spent: dict[str, float] = defaultdict(float)  # seconds and counts, until someone takes them
        self.stop_signal: Callable[[], int | None] = lambda: None  # gives the signal that has asked the run to stop
        self._stop_at = math.inf
        self._loads = self._losses = self._requests = 0
        self._lost: SamplerLost | None = None
        self._since = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._loaded = asyncio.Event()
        self._running = in_thread(self._run)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        concurrent.futures.wait([self._running], 5)

    # On the main thread.

    def issue(self, tickets: Sequence[Ticket]) -> list[Future[Group]]:
        """On return the sampler has all their requests, so that its batches do not depend on timing."""

        async def start() -> list[Future[Group]]:
            futures = [asyncio.run_coroutine_threadsafe(self._group(ticket), self._loop) for ticket in tickets]
            for _ in range(2):  # one turn of the loop makes the tasks, and the next runs each to its first wait
                await asyncio.sleep(0)
            return futures

        return self._on_loop(start())

    def collect(self, futures: Sequence[Future[Group]]) -> list[Group] | None:
        """None if the sampler needs its weights again first.

        A sampler that shares this thread is let finish later batches too. Their rewards then overlap the training.
        """
        while not self._lost:
            self._check_stop()
            if self.sampler.step():
                continue
            done, left = concurrent.futures.wait(futures, 0.005, concurrent.futures.FIRST_EXCEPTION)
            for future in done:
                future.result()  # raises what went wrong
            if not left:
                self._losses = 0
                return [future.result() for future in futures]
            self._check_loop()
        self._count_loss(self._lost)
        return None

    def load(self, chunks: Iterator[Mapping[str, Tensor]], version: int) -> bool:
        """False if the transfer broke. Nothing more is sampled until one succeeds."""
        try:
            self.sampler.load(chunks, version)
        except SamplerLost as error:
            self._loop.call_soon_threadsafe(self._loaded.clear)
            self._count_loss(error)
            return False

        async def resume() -> None:
            self.version, self._loads, self._lost = version, self._loads + 1, None
            self._loaded.set()

        self._on_loop(resume())
        return True

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while concurrent.futures.wait([future], 1).not_done:
            self._check_loop()
        return future.result()

    def _count_loss(self, error: SamplerLost) -> None:
        self._losses += 1
        self.spent["restarts"] += 1
        if self._losses > TRIES:
            raise TreadleError(f"The sampler was lost {self._losses} times in a row. The last time: {error}")
        self.say(f"The sampler was lost, and gets its weights again: {error}")
        time.sleep(BACK_OFF * (2 ** (self._losses - 1) - 1))

    def _check_stop(self) -> None:
        """Slow rollouts, or a reward that times out again and again, must not keep a stopped run from saving."""
        if number := self.stop_signal():
            self._stop_at = min(self._stop_at, time.monotonic() + STOP_PATIENCE)
            if time.monotonic() >= self._stop_at:
                raise Interrupted(number)

    def _check_loop(self) -> None:
        if self._running.done():
            raise TreadleError(f"A reward or tool ended the producer: {self._running.exception()!r}")

    # On the event loop.

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()
            for task in (tasks := asyncio.all_tasks(self._loop)):
                task.cancel()
            if tasks:
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=2))

    async def _group(self, ticket: Ticket) -> Group:
        attempt = 0
        while True:
            await self._loaded.wait()
            version = self.version
            loads = self._loads
            seed = seed_of(self.seed, ticket.name, attempt)
            try:
                episodes = await self.runner.play(ticket.prompt, ticket.context, ticket.count, seed, self._submit)
                break
            except SamplerLost as error:
                if loads == self._loads and self._loaded.is_set():  # or it has been seen to already
                    self._loaded.clear()
                    self._lost = error
            except RequestFailed as error:
                if (attempt := attempt + 1) > TRIES:
                    raise TreadleError(f"Sampling a prompt failed {attempt} times. The last time: {error}") from None
                self.spent["retries"] += 1
                await asyncio.sleep(BACK_OFF * 2 ** (attempt - 1))
        began = time.monotonic()
        scored = await self.rewards.score(episodes, self.step, self.total)
        self.spent["reward"] += time.monotonic() - began
        self.spent["groups"] += 1
        return Group(ticket, version, episodes, scored)

    def _submit(self, request: Request) -> asyncio.Future[list[Completion]]:
        def ended(future: asyncio.Future[list[Completion]]) -> None:
            self._clock(-1)
            if not future.cancelled() and not future.exception():
                self.spent["tokens"] += sum(len(completion.tokens) for completion in future.result())

        self._clock(+1)
        future = asyncio.wrap_future(self.sampler.submit(request))
        future.add_done_callback(ended)
        return future

    def _clock(self, change: int) -> None:
        now = time.monotonic()
        self.spent["sampling" if self._requests else "sampler_wait"] += now - self._since
        self._requests = self._requests + change
        self._since = now
