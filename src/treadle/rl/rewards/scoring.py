"""Scoring a group with all the rewards, each in a worker process where it can be."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from treadle.data.formats.prompt_rows import Prompt
from treadle.data.messages.literals import lookup
from treadle.data.rows import Row
from treadle.recipe.sections.rl import Reward, RolloutSettings
from treadle.rl.rewards.builtin_rewards import BUILTIN_REWARDS, GOLD_TESTS, last_text
from treadle.rl.rewards.functions import ALWAYS, KEY, Golds, RewardCall, Verdict, load, name_of
from treadle.rl.rewards.gold_answers import column_advice, find_column
from treadle.rl.rewards.workers import AsyncWorker, PlainWorker, Setup
from treadle.rl.rollouts import Episode
from treadle.runtime import caller, user_calls
from treadle.runtime.background import in_thread
from treadle.runtime.errors import InputError

DEFAULT_TIMEOUT = 60  # seconds for one call of the rewards
GOLDS_CHECKED = 500  # at the start, spread evenly over the rows


@dataclass(frozen=True)
class Scored:
    rewards: NDArray[np.float64]  # [episodes, functions], NaN where there is none
    errors: list[str]  # of the episodes that are unscored because something failed
    metrics: list[tuple[str, float]]
    extras: list[dict[str, Any]]  # for each episode


class Rewards:
    """A list of reward functions, loaded and checked against the rows. Close it to end its workers."""

    def __init__(
        self,
        functions: Sequence[Reward],
        prompts: Sequence[Prompt],
        *,
        key: str = KEY,
        held_out: Sequence[Prompt] = (),
        weights: Sequence[float] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        num_workers: int = 1,
        has_tools: bool = False,
        has_environment: bool = False,
        environment_reward: str | None = None,
    ) -> None:
        """Errors name the recipe's `key`. `environment_reward` names the reward that episodes bring with them."""
        self.functions = functions
        self.key = key
        self.timeout = timeout
        self.has_environment = has_environment
        self.environment_reward = environment_reward
        columns = dict.fromkeys(name for prompt in (*prompts, *held_out) for name in prompt.row)
        self.columns = [name for name in columns if name not in ("prompt", *ALWAYS)]
        names = [name_of(reward.function) for reward in functions]
        if environment_reward:
            names.append(environment_reward)
        self.names = [name if names.count(name) == 1 else f"{name}_{i + 1}" for i, name in enumerate(names)]
        self.weights = np.ones(len(names))
        self.weights[: len(functions)] = weights or 1

        self._gold_columns: dict[int, str] = {}  # by the reward's index
        self._plain_workers: list[PlainWorker] = []
        self._async_worker: AsyncWorker | None = None
        self._here: dict[int, Callable[..., Any]] = {}  # the functions that run in this process
        try:
            with self._under_key():
                self._start(self._find_golds(prompts, held_out), num_workers, has_tools)
        except BaseException:
            self.close()
            raise
        self._idle: asyncio.Queue[PlainWorker] = asyncio.Queue()
        for worker in self._plain_workers:
            self._idle.put_nowait(worker)

    @classmethod
    def from_settings(
        cls,
        settings: RolloutSettings,
        prompts: Sequence[Prompt],
        environment_reward: str | None,
        held_out: Sequence[Prompt] = (),
    ) -> Self:
        """Load the rewards of an RL objective."""
        return cls(
            settings.rewards,
            prompts,
            held_out=held_out,
            weights=settings.reward_weights,
            timeout=settings.reward_timeout,
            num_workers=settings.reward_num_workers,
            has_tools=bool(settings.tools),
            has_environment=bool(settings.environment_factory),
            environment_reward=environment_reward,
        )

    def _find_golds(self, prompts: Sequence[Prompt], held_out: Sequence[Prompt]) -> list[Golds]:
        """Choose the column of each reward that needs golds. Return samples of them, for a worker to check."""
        rows = [prompt.row for prompt in prompts]
        sets = {"rows": rows}
        if held_out and len(self.names) == 1:  # with more rewards, the held-out rows may be meant for another one
            sets["held-out rows"] = [prompt.row for prompt in held_out]
        samples = []
        for index, reward in enumerate(self.functions):
            if reward.function in GOLD_TESTS and rows:
                column = self._gold_columns[index] = find_column(reward.args, rows, KEY)
                samples += [_sample_golds(reward.function, column, name, found) for name, found in sets.items()]
        return samples

    def _start(self, golds: list[Golds], num_workers: int, has_tools: bool) -> None:
        """Give each function a place to run."""
        rewards = {index: (reward.function, reward.args) for index, reward in enumerate(self.functions)}
        columns = [*self.columns, *(["environments"] if self.has_environment else [])]

        def can_leave(path: str) -> bool:
            """An environment stays in this process, and so do the functions that may look at it."""
            return path in BUILTIN_REWARDS or not (self.has_environment or path.startswith(caller.PREFIX))

        sent = {index: reward for index, reward in rewards.items() if can_leave(reward[0])}
        setup = Setup(sent, columns, self.timeout, golds)
        if sent:
            self._plain_workers = [PlainWorker(setup) for _ in range(num_workers)]
        placed = {index for worker in self._plain_workers for index in worker.ready()}
        if not placed:
            self.close()
        awaited = {index: reward for index, reward in sent.items() if index not in placed}
        if awaited and not has_tools:  # with tools they stay here, where they can read what those have noted
            self._async_worker = AsyncWorker(dataclasses.replace(setup, rewards=awaited, golds=(), runs_async=True))
            self._async_worker.ready()
            placed |= set(awaited)
        for index in rewards.keys() - placed:
            self._here[index] = load(*rewards[index], columns, self.timeout)

    @contextlib.contextmanager
    def _under_key(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(str(error).replace(KEY, self.key, 1)) from None

    def close(self) -> None:
        while self._plain_workers:
            self._plain_workers.pop().close()
        if self._async_worker:
            self._async_worker.close()

    async def score(self, episodes: Sequence[Episode], step: int, total: int) -> Scored:
        """After a failure each episode is tried alone. If it fails again it has no score: a part would look low."""
        state = SimpleNamespace(global_step=step, max_steps=total)
        playable = [index for index, episode in enumerate(episodes) if not episode.error]
        verdicts = [(playable, await self._call([episodes[index] for index in playable], state))] if playable else []
        if verdicts and verdicts[0][1].error:
            alone = await asyncio.gather(*(self._call([episodes[index]], state) for index in playable))
            verdicts = [([index], verdict) for index, verdict in zip(playable, alone, strict=True)]

        errors = [episode.error for episode in episodes if episode.error]
        scored = Scored(np.full((len(episodes), len(self.names)), np.nan), errors, [], [{} for _ in episodes])
        for indices, verdict in verdicts:
            if verdict.error:
                scored.errors.append(verdict.error)
                continue
            for function, values in verdict.values.items():
                scored.rewards[indices, function] = values
            if self.environment_reward:
                scored.rewards[indices, -1] = [episodes[index].own_reward for index in indices]
            scored.metrics.extend(verdict.metrics)
            for column, values in verdict.extras.items():
                for index, value in zip(indices, values, strict=False):
                    scored.extras[index][column] = value
        return scored

    def _inputs(self, episodes: Sequence[Episode], state: SimpleNamespace) -> RewardCall:
        token_ids = [episode.tokens for episode in episodes]
        arguments = {
            **{name: [episode.prompt.row.get(name) for episode in episodes] for name in self.columns},
            "prompts": [episode.prompt.shown for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": token_ids,
            "trainer_state": state,
        }
        shipped: dict[int, dict[str, Any]] = {}
        for index, reward in enumerate(self.functions):
            if reward.function in BUILTIN_REWARDS:
                texts = [episode.prefill + last_text(episode.completion) for episode in episodes]
                shipped[index] = {"completions": texts, "completion_ids": token_ids}
            if column := self._gold_columns.get(index):
                shipped[index]["answers"] = [lookup(episode.prompt.row, column) for episode in episodes]
        return RewardCall(len(episodes), arguments, shipped)

    async def _call(self, episodes: Sequence[Episode], state: SimpleNamespace) -> Verdict:
        call = self._inputs(episodes, state)
        parts = [self._call_here(index, call, episodes) for index in sorted(self._here)]
        if self._async_worker:
            parts.append(self._async_worker.ask(call))
        if self._plain_workers:
            parts.append(self._call_plain(call))
        verdict = Verdict()
        with self._under_key():
            for part in await asyncio.gather(*parts):
                verdict.merge(part)
        return verdict

    async def _call_here(self, index: int, call: RewardCall, episodes: Sequence[Episode]) -> Verdict:
        verdict = Verdict()
        arguments = call.copy().arguments_for(index, verdict)
        if self.has_environment:
            arguments["environments"] = [episode.environment for episode in episodes]
        timeout = self.timeout
        if caller.is_remote(self.functions[index].function):
            timeout = 4 * timeout + 1  # the other process keeps the time, and may have to move the call once
        with verdict.catching(self.names[index]):
            result = await user_calls.call(self._here[index], arguments, timeout, repeatable=True)
            verdict.take(index, self.names[index], result, call.count)
        return verdict

    async def _call_plain(self, call: RewardCall) -> Verdict:
        worker = await self._idle.get()
        try:
            return await asyncio.wrap_future(in_thread(worker.ask, call))
        finally:
            self._idle.put_nowait(worker)


def _sample_golds(reward: str, column: str, name: str, rows: Sequence[Row]) -> Golds:
    values = [value for row in rows if (value := lookup(row, column)) not in (None, "", [])]
    return Golds(reward, column, name, values[:: 1 + len(values) // GOLDS_CHECKED], column_advice(rows))
