"""Scoring episodes with a list of reward functions, which run in worker processes where they can."""

import asyncio
import contextlib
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
from treadle.rl.episodes.episode import Episode
from treadle.rl.rewards.builtin_rewards import BUILTIN_REWARDS, GOLD_TESTS, last_text
from treadle.rl.rewards.functions import (
    KEY,
    STANDARD_ARGUMENTS,
    GoldSample,
    RewardCall,
    RewardResult,
    load_reward,
    name_of,
)
from treadle.rl.rewards.gold_answers import column_advice, find_column
from treadle.rl.rewards.workers import AsyncRewardWorkers, PlainRewardWorkers, RewardWorkerConfig
from treadle.runtime import api_functions, timed_calls
from treadle.runtime.errors import InputError

DEFAULT_TIMEOUT = 60  # seconds for one call of the rewards
GOLDS_CHECKED = 500  # at the start, spread evenly over the rows


@dataclass(frozen=True)
class Scored:
    """The rewards of some episodes, and what the functions logged about them."""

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
        own_reward: str | None = None,
    ) -> None:
        """Errors name the recipe's `key`. `own_reward` names the reward that episodes bring with them."""
        self.functions = functions
        self.key = key
        self.timeout = timeout
        self.has_environment = has_environment
        self.own_reward = own_reward
        columns = dict.fromkeys(name for prompt in (*prompts, *held_out) for name in prompt.row)
        self.columns = [name for name in columns if name not in ("prompt", *STANDARD_ARGUMENTS)]
        names = [name_of(reward.function) for reward in functions]
        if own_reward:
            names.append(own_reward)
        self.names = [name if names.count(name) == 1 else f"{name}_{i + 1}" for i, name in enumerate(names)]
        self.weights = np.ones(len(names))
        self.weights[: len(functions)] = weights or 1

        self._gold_columns: dict[int, str] = {}  # by the reward's index
        self._workers: list[PlainRewardWorkers | AsyncRewardWorkers] = []
        self._in_process: dict[int, Callable[..., Any]] = {}  # the functions that no worker runs
        try:
            with self._under_key():
                self._start(self._find_golds(prompts, held_out), num_workers, has_tools)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_settings(
        cls,
        settings: RolloutSettings,
        prompts: Sequence[Prompt],
        own_reward: str | None,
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
            own_reward=own_reward,
        )

    def _find_golds(self, prompts: Sequence[Prompt], held_out: Sequence[Prompt]) -> list[GoldSample]:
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

    def _start(self, golds: list[GoldSample], num_workers: int, has_tools: bool) -> None:
        """Load each function where it will run: in the plain workers, the async worker or this process."""
        rewards = {index: (reward.function, reward.args) for index, reward in enumerate(self.functions)}
        columns = [*self.columns, *(["environments"] if self.has_environment else [])]

        def can_run_in_worker(path: str) -> bool:
            """Return False for a function given from Python, and for one that may look at an environment."""
            return path in BUILTIN_REWARDS or not (self.has_environment or path.startswith(api_functions.PREFIX))

        portable = {index: reward for index, reward in rewards.items() if can_run_in_worker(reward[0])}
        placed: list[int] = []
        if portable:
            config = RewardWorkerConfig(portable, columns, self.timeout, golds)
            placed += self._add_workers(PlainRewardWorkers(config, num_workers))
        async_rewards = {index: reward for index, reward in portable.items() if index not in placed}
        if async_rewards and not has_tools:  # with tools they stay here, where they can read what those have recorded
            placed += self._add_workers(AsyncRewardWorkers(RewardWorkerConfig(async_rewards, columns, self.timeout)))
        for index, (path, args) in rewards.items():
            if index not in placed:
                self._in_process[index] = load_reward(path, args, columns, self.timeout)

    def _add_workers(self, workers: PlainRewardWorkers | AsyncRewardWorkers) -> list[int]:
        """Start the workers, and keep them if they have a function to run. Return the indices of those functions."""
        self._workers.append(workers)
        indices = workers.start()
        if not indices:
            self._workers.pop().close()
        return indices

    @contextlib.contextmanager
    def _under_key(self) -> Iterator[None]:
        """Make errors name the key that these rewards have in the recipe."""
        try:
            yield
        except InputError as error:
            raise InputError(str(error).replace(KEY, self.key, 1)) from None

    def close(self) -> None:
        for workers in self._workers:
            workers.close()

    async def score(self, episodes: Sequence[Episode], step: int, total: int) -> Scored:
        """Score the episodes with every function, at this step of `total`.

        After a failure each episode is tried alone. One that fails again gets no score at all, because the sum of only
        some rewards would look low.
        """
        state = SimpleNamespace(global_step=step, max_steps=total)
        valid = [index for index, episode in enumerate(episodes) if not episode.error]
        results = []  # each with the indices of its episodes
        if valid:
            together = await self._call([episodes[index] for index in valid], state)
            results = [(valid, together)]
            if together.error:
                alone = await asyncio.gather(*(self._call([episodes[index]], state) for index in valid))
                results = [([index], result) for index, result in zip(valid, alone, strict=True)]

        errors = [episode.error for episode in episodes if episode.error]
        scored = Scored(np.full((len(episodes), len(self.names)), np.nan), errors, [], [{} for _ in episodes])
        for indices, result in results:
            if result.error:
                scored.errors.append(result.error)
                continue
            for function, values in result.values.items():
                scored.rewards[indices, function] = values
            if self.own_reward:
                scored.rewards[indices, -1] = [episodes[index].own_reward for index in indices]
            scored.metrics.extend(result.metrics)
            for column, values in result.extras.items():
                for index, value in zip(indices, values, strict=False):
                    scored.extras[index][column] = value
        return scored

    def _inputs(self, episodes: Sequence[Episode], state: SimpleNamespace) -> RewardCall:
        token_ids = [episode.tokens for episode in episodes]
        arguments = {
            **{name: [episode.prompt.row.get(name) for episode in episodes] for name in self.columns},
            "prompts": [episode.prompt.for_rewards for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": token_ids,
            "trainer_state": state,
        }
        builtin_arguments: dict[int, dict[str, Any]] = {}
        for index, reward in enumerate(self.functions):
            if reward.function in BUILTIN_REWARDS:
                texts = [episode.prefill + last_text(episode.completion) for episode in episodes]
                builtin_arguments[index] = {"completions": texts, "completion_ids": token_ids}
            if column := self._gold_columns.get(index):
                builtin_arguments[index]["answers"] = [lookup(episode.prompt.row, column) for episode in episodes]
        return RewardCall(len(episodes), arguments, builtin_arguments)

    async def _call(self, episodes: Sequence[Episode], state: SimpleNamespace) -> RewardResult:
        call = self._inputs(episodes, state)
        parts = [self._call_in_process(index, call, episodes) for index in self._in_process]
        parts += [workers.score(call) for workers in reversed(self._workers)]  # async ones first
        result = RewardResult()
        with self._under_key():
            for part in await asyncio.gather(*parts):
                result.merge(part)
        return result

    async def _call_in_process(self, index: int, call: RewardCall, episodes: Sequence[Episode]) -> RewardResult:
        result = RewardResult()
        arguments = call.copy().arguments_for(index, result)
        if self.has_environment:
            arguments["environments"] = [episode.environment for episode in episodes]
        timeout = self.timeout
        if api_functions.is_remote(self.functions[index].function):
            timeout = 4 * timeout + 1  # the other process keeps the time, and may have to move the call once
        with result.catching(self.names[index]):
            returned = await timed_calls.call(self._in_process[index], arguments, timeout, repeatable=True)
            result.record(index, self.names[index], returned, call.count)
        return result


def _sample_golds(reward: str, column: str, name: str, rows: Sequence[Row]) -> GoldSample:
    values = [value for row in rows if (value := lookup(row, column)) not in (None, "", [])]
    return GoldSample(reward, column, name, values[:: 1 + len(values) // GOLDS_CHECKED], column_advice(rows))
