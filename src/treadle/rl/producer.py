"""From prompts through the sampler to rewards, on the background event loop. Only rank 0 has a producer."""

import asyncio
import concurrent.futures
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from treadle.data.formats.prompt_rows import Prompt
from treadle.data.sources.prepare import PreparedData
from treadle.rl.episodes.episode import Episode, Runner, seed_of
from treadle.rl.rewards.scoring import Rewards, Scored
from treadle.runtime import event_loop
from treadle.runtime.errors import Stopped, TreadleError
from treadle.sampling.sampler import Completion, Request, RequestFailed, SamplerLost, SyncedSampler

RETRIES = 3
BACK_OFF = 1.0  # seconds before the first retry, and twice as long before each next one
CLOSE_TIMEOUT = 2.0  # seconds for cancelled groups to end
STOP_PATIENCE = 10.0  # seconds for which groups are still awaited after a signal to stop


class Interrupted(Stopped, Exception):
    """A signal has ended the wait for rollouts.

    The weights are still those of the last step, so this is an Exception too: the loop saves that step on any error.
    """


@dataclass(frozen=True)
class GroupRequest:
    """A prompt to roll out `count` times."""

    id: object  # it seeds the group: a running number in training, and a text for a held-out prompt
    prompt: Prompt
    context: Sequence[int]  # the prompt's tokens
    count: int

    @classmethod
    def of(cls, data: PreparedData, row: int, id: object, count: int) -> Self:
        return cls(id, data.prompts[row], data.samples[row].tokens.tolist(), count)


@dataclass(frozen=True)
class Group:
    """The scored rollouts of one prompt."""

    request: GroupRequest
    version: int  # of the oldest weights that may have made any of its tokens
    episodes: list[Episode]
    scored: Scored


class Producer:
    """Turns prompts into scored groups in the background. It retries failed requests, and notices a lost sampler."""

    def __init__(
        self,
        sampler: SyncedSampler,
        runner: Runner,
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
        self.version = 0  # of the sampler's weights
        self.step = 0  # the trainer's
        self.stats: dict[str, float] = defaultdict(float)  # seconds and counts, since the last batch
        self.stop_signal: Callable[[], int | None] = lambda: None  # gives the signal that has asked the run to stop
        self.first_error: str | None = None  # for which an episode went unscored
        self._stop_at = math.inf
        self._told: set[str] = set()  # the topics of the notices that the user has had
        self._loads = 0
        self._losses = 0  # of the sampler, in a row
        self._in_flight = 0  # requests at the sampler
        self._lost: SamplerLost | None = None
        self._since = time.monotonic()
        self._loaded = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()  # one for each group that is under way

    def close(self) -> None:
        """Cancel the groups that are under way."""
        concurrent.futures.wait([event_loop.submit(self._cancel_groups())], CLOSE_TIMEOUT)

    # On the main thread.

    def submit(self, requests: Sequence[GroupRequest]) -> list[Future[Group]]:
        """Start the groups. On return the sampler has all their requests, so its batches do not depend on timing."""

        async def start() -> list[Future[Group]]:
            futures = [event_loop.submit(self._group(request)) for request in requests]
            for _ in range(2):  # one turn of the loop makes the tasks, and the next runs each to its first wait
                await asyncio.sleep(0)
            return futures

        return event_loop.submit(start()).result()

    def collect(self, futures: Sequence[Future[Group]]) -> list[Group] | None:
        """Wait for the groups, and return them. Return None if the sampler needs its weights again first.

        A sampler that shares this thread also finishes later batches, whose rewards then overlap the training.
        """
        while not self._lost:
            self._check_stop()
            if self.sampler.step():
                continue
            done, pending = concurrent.futures.wait(futures, 0.005, concurrent.futures.FIRST_EXCEPTION)
            for future in done:
                future.result()  # raises what went wrong
            if not pending:
                self._losses = 0
                groups = [future.result() for future in futures]
                self._tell(groups)
                return groups
        self._count_loss(self._lost)
        return None

    def load(self, chunks: Iterator[Mapping[str, Tensor]], version: int) -> bool:
        """Send new weights, and return whether they arrived. If not, nothing is sampled until a transfer succeeds."""
        try:
            self.sampler.load(chunks, version)
        except SamplerLost as error:
            event_loop.submit(self._pause())
            self._count_loss(error)
            return False
        event_loop.submit(self._resume(version)).result()
        return True

    def _tell(self, groups: Sequence[Group]) -> None:
        """Show the run's first error of an episode or a reward, and its first notice on each topic."""
        for group in groups:
            for topic, notice in (item for episode in group.episodes for item in episode.notices.items()):
                if topic not in self._told:
                    self._told.add(topic)
                    self.say(notice)
            if group.scored.errors and not self.first_error:
                self.first_error = group.scored.errors[0]
                self.say(f"{self.first_error}\nSuch completions are not trained on. pipeline/unscored counts them.")

    def _count_loss(self, error: SamplerLost) -> None:
        self._losses += 1
        self.stats["restarts"] += 1
        if self._losses > RETRIES:
            raise TreadleError(f"The sampler was lost {self._losses} times in a row. The last time: {error}")
        self.say(f"The sampler was lost, and gets its weights again: {error}")
        time.sleep(BACK_OFF * (2 ** (self._losses - 1) - 1))

    def _check_stop(self) -> None:
        """Give up soon after a stop signal, so that slow rollouts or rewards cannot keep the run from saving."""
        if number := self.stop_signal():
            self._stop_at = min(self._stop_at, time.monotonic() + STOP_PATIENCE)
            if time.monotonic() >= self._stop_at:
                raise Interrupted(number)

    # On the event loop.

    async def _pause(self) -> None:
        self._loaded.clear()

    async def _resume(self, version: int) -> None:
        self.version = version
        self._loads += 1
        self._lost = None
        self._loaded.set()

    async def _cancel_groups(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _group(self, request: GroupRequest) -> Group:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        attempt = 0
        while True:
            await self._loaded.wait()
            version = self.version
            loads = self._loads
            seed = seed_of(self.seed, request.id, attempt)
            try:
                episodes = await self.runner.run(request.prompt, request.context, request.count, seed, self._sample)
                break
            except SamplerLost as error:
                if loads == self._loads and self._loaded.is_set():  # otherwise this loss is known already
                    self._loaded.clear()
                    self._lost = error
            except RequestFailed as error:
                attempt += 1
                if attempt > RETRIES:
                    raise TreadleError(f"Sampling a prompt failed {attempt} times. The last time: {error}") from None
                self.stats["retries"] += 1
                await asyncio.sleep(BACK_OFF * 2 ** (attempt - 1))
        start = time.monotonic()
        scored = await self.rewards.score(episodes, self.step, self.total)
        self.stats["reward"] += time.monotonic() - start
        self.stats["groups"] += 1
        return Group(request, version, episodes, scored)

    def _sample(self, request: Request) -> asyncio.Future[list[Completion]]:
        def ended(future: asyncio.Future[list[Completion]]) -> None:
            self._track_time(-1)
            if not future.cancelled() and not future.exception():
                self.stats["tokens"] += sum(len(completion.tokens) for completion in future.result())

        async def once_loaded() -> list[Completion]:
            await self._loaded.wait()
            return await self._sample(request)

        if not self._loaded.is_set():  # a later turn of an episode, while the sampler may have other weights
            return asyncio.ensure_future(once_loaded())
        self._track_time(+1)
        future = asyncio.wrap_future(self.sampler.submit(request))
        future.add_done_callback(ended)
        return future

    def _track_time(self, change: int) -> None:
        """Count the time since the last call as busy or idle, and change the number of requests in flight."""
        now = time.monotonic()
        self.stats["sampling" if self._in_flight else "sampler_wait"] += now - self._since
        self._in_flight += change
        self._since = now
