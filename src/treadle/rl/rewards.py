"""Scoring a group: plain functions in worker processes, and `async` ones on the producer's event loop."""

import asyncio
import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.background import Child, in_thread
from treadle.data.prompts import Prompt
from treadle.errors import InputError
from treadle.recipe.rl import SHIPPED_REWARDS, GrpoSettings
from treadle.rl.episodes import Episode
from treadle.rl.functions import ALWAYS, KEY, Verdict, load, name_of
from treadle.rl.tools import call

IMPORTING = 600  # seconds for a worker to import the rewards


@dataclass(frozen=True)
class Scored:
    rewards: NDArray[np.float64]  # [episodes, functions], NaN where there is none
    errors: list[str]  # of the episodes that are unscored because something failed
    metrics: list[tuple[str, float]]
    extras: list[dict[str, Any]]  # for each episode


class _Worker:
    """Only a process can be killed when it hangs, and only its main thread can use `signal.alarm`."""

    def __init__(self, setup: Any) -> None:
        self.setup, self.closed = setup, False
        self._start()

    def _start(self) -> None:
        self.child, self.plain = Child("treadle.rl.functions"), None
        self.child.connection.send(self.setup)

    def ready(self) -> list[int]:
        """The functions that it runs."""
        if self.plain is None:
            try:
                self.plain = self._receive(IMPORTING)
            except (EOFError, OSError) as error:
                raise InputError(f"{KEY}: importing them failed: {self._ended(error)}") from None
        return list(self.plain or ())

    def ask(self, given: dict[str, Any], timeout: float) -> Verdict:
        self.ready()
        try:
            self.child.connection.send(given)
            return Verdict(**self._receive(timeout))
        except (EOFError, OSError) as error:
            cause = self._ended(error)
            self.child.connection.close()
            if not self.closed:
                self._start()
            return Verdict(error=f"The rewards failed: {cause}.")

    def _receive(self, timeout: float) -> Any:
        if not self.child.connection.poll(timeout):
            raise TimeoutError(f"no result after {timeout:g} seconds")
        if isinstance(answer := self.child.connection.recv(), InputError):
            raise answer
        return answer

    def _ended(self, error: Exception) -> str:
        how = self.child.kill()
        return str(error) if isinstance(error, TimeoutError) else f"their process ended with {how}"


class Rewards:
    def __init__(
        self, settings: GrpoSettings, prompts: Sequence[Prompt], environment: str | None, key: str = KEY
    ) -> None:
        """`environment` names the reward that episodes bring with them, if they do."""
        self.settings, self.environment, self.key = settings, environment, key
        columns = dict.fromkeys(name for prompt in prompts for name in prompt.row)
        self.columns = [name for name in columns if name not in ("prompt", *ALWAYS)]
        names = [name_of(reward.function) for reward in settings.rewards] + ([environment] if environment else [])
        self.names = [name if Counter(names)[name] == 1 else f"{name}_{i + 1}" for i, name in enumerate(names)]
        self.weights = np.ones(len(names))
        self.weights[: len(settings.rewards)] = settings.reward_weights or 1

        # An environment cannot leave this process, so the functions that may look at it stay here too.
        stateful = bool(settings.environment_factory)
        given = [*self.columns, *(["environments"] if stateful else [])]
        rewards = {index: (reward.function, reward.args) for index, reward in enumerate(settings.rewards)}
        sent = {index: reward for index, reward in rewards.items() if not stateful or reward[0] in SHIPPED_REWARDS}
        self._workers = [_Worker((sys.path, sent, given)) for _ in range(settings.reward_num_workers if sent else 0)]
        try:
            with self._under_key():
                plain = {index for worker in self._workers for index in worker.ready()}
                self._here = {index: load(*reward, given) for index, reward in rewards.items() if index not in plain}
            if not plain:
                self.close()
        except BaseException:
            self.close()
            raise
        self._idle: asyncio.Queue[_Worker] = asyncio.Queue()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    @contextlib.contextmanager
    def _under_key(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(str(error).replace(KEY, self.key, 1)) from None

    def close(self) -> None:
        while self._workers:
            worker = self._workers.pop()
            worker.closed = True
            worker.child.kill()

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
            if self.environment:
                scored.rewards[indices, -1] = [episodes[index].own_reward for index in indices]
            scored.metrics.extend(verdict.metrics)
            for column, values in verdict.extras.items():
                for index, value in zip(indices, values, strict=False):
                    scored.extras[index][column] = value
        return scored

    async def _call(self, episodes: Sequence[Episode], state: SimpleNamespace) -> Verdict:
        given = {
            **{name: [episode.prompt.row.get(name) for episode in episodes] for name in self.columns},
            "prompts": [episode.prompt.shown for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [episode.tokens for episode in episodes],
            "trainer_state": state,
        }
        environments = {"environments": [e.environment for e in episodes]} if self.settings.environment_factory else {}
        verdict = Verdict()

        async def here(index: int) -> None:
            # A copy, since the function may change what it is given, and these are the tokens to be trained on.
            arguments = verdict.arguments(copy.deepcopy(given) | environments)
            try:
                result = await call(self._here[index], arguments, self.settings.reward_timeout)
                verdict.take(index, self.names[index], result, len(episodes))
            except InputError:
                raise
            except Exception:
                verdict.fail(self.names[index])

        async def in_worker() -> None:
            worker = await self._idle.get()
            asked = in_thread(worker.ask, given, self.settings.reward_timeout)
            try:
                theirs = await asyncio.wrap_future(asked)
            finally:
                self._idle.put_nowait(worker)
            verdict.values |= theirs.values
            verdict.metrics += theirs.metrics
            verdict.extras |= theirs.extras
            verdict.error = verdict.error or theirs.error

        with self._under_key():
            await asyncio.gather(*map(here, self._here), *([in_worker()] if self._workers else []))
        return verdict
