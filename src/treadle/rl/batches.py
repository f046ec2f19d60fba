"""Rank 0's side of the RL source: from scheduled prompts to the samples of a step."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from treadle.data.sources.prepare import PreparedData
from treadle.data.sources.source import Position, Step
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl.advantages import Array, advantages
from treadle.rl.metrics import completion_records, describe
from treadle.rl.producer import Group, GroupRequest, Producer
from treadle.rl.prompt_schedule import PromptSchedule
from treadle.rl.replay import Replay, Rollout, rollouts_of, sample_of
from treadle.runtime.errors import TreadleError

MAX_UNSCORED_BATCHES = 3  # in a row, in each of which over half of the completions have no score


class BatchBuilder:
    """Starts rollouts as far ahead as staleness allows, and turns each batch of scored groups into a `Step`."""

    def __init__(
        self,
        recipe: Recipe,
        settings: RolloutSettings,
        producer: Producer,
        data: PreparedData,
        position: Position | None,
    ) -> None:
        saved = position or {}
        self.settings = settings
        self.producer = producer
        self.data = data
        self.total_batches = producer.total // settings.num_iterations
        self.schedule = PromptSchedule(recipe, settings, data.sizes, position)
        self.replay = Replay(settings, recipe.train.seed, saved.get("replay", ()))
        self._tokens: int = saved.get("tokens", 0)
        self._submitted: dict[int, list[Future[Group]]] = {}  # by batch
        self._unscored_batches = 0

    def next_step(self, sampler_version: int) -> Step | None:
        """Return the next batch, or None if the sampler needs its weights again first."""
        self._submit_ahead(sampler_version)
        version = self.schedule.version
        start = time.monotonic()
        groups = self.producer.collect(self._submitted[version])
        self.producer.stats["trainer_wait"] += time.monotonic() - start
        if groups is None:
            return None
        del self._submitted[version]
        return self._step_of(groups, version)

    def _submit_ahead(self, sampler_version: int) -> None:
        first = self.schedule.version + len(self._submitted)
        last = min(sampler_version + self.settings.max_staleness, self.total_batches - 1)
        for batch in range(first, last + 1):
            numbered = enumerate(self.schedule.rows(batch), batch * self.schedule.batch_size)
            count = self.settings.num_generations
            requests = [GroupRequest.of(self.data, row, number, count) for number, row in numbered]
            self._submitted[batch] = self.producer.submit(requests)

    def _step_of(self, groups: list[Group], version: int) -> Step:
        rewards = self.producer.rewards
        metrics = describe(groups, self.producer)
        self._check_unscored(groups, metrics.get("pipeline/unscored", 0))

        values = np.stack([group.scored.rewards for group in groups])
        batch_advantages = advantages(values, rewards.weights, self.settings)
        fresh: list[list[Rollout]] = []
        for group, group_advantages in zip(groups, batch_advantages.tolist(), strict=True):
            fresh.append([])
            for episode, advantage in zip(group.episodes, group_advantages, strict=True):
                fresh[-1] += rollouts_of(episode, advantage, self.settings)
        mixed = self.replay.mix(fresh, values, version)
        samples = [sample_of(rollout) for group in mixed for rollout in group]
        rows = zip(self.schedule.rows(version), values, strict=True)
        rerolled = self.schedule.advance([row for row, group_values in rows if _all_zero(group_values)])
        self._tokens += sum(len(one["context"]) + len(one["tokens"]) for group in fresh for one in group)

        if rewards.names:
            metrics["frac_reward_zero_std"] = float((~batch_advantages.any(1)).mean())
        lags = [version - group.version for group in groups]
        metrics |= {
            "num_tokens": self._tokens,
            "pipeline/lag_mean": sum(lags) / len(lags),
            "pipeline/lag_max": max(lags),
            "pipeline/queue_depth": sum(future.done() for batch in self._submitted.values() for future in batch),
            "pipeline/replayed": sum(old is not new for old, new in zip(fresh, mixed, strict=True)),
            "pipeline/rerolled": rerolled,
        }
        metrics |= self._take_stats()
        position = {**self.schedule.position, "tokens": self._tokens, "replay": list(self.replay.entries)}
        completions = completion_records(groups[: self.settings.log_groups], batch_advantages, rewards)
        return Step(samples, position, metrics, completions, rewarded=bool(rewards.names))

    def _check_unscored(self, groups: Sequence[Group], unscored: float) -> None:
        """End the run if most completions keep going without a score."""
        mostly_unscored = unscored > len(groups) * self.settings.num_generations / 2
        self._unscored_batches = self._unscored_batches + 1 if mostly_unscored else 0
        if self._unscored_batches == min(MAX_UNSCORED_BATCHES, self.total_batches):
            names = " and ".join(self.producer.rewards.names)
            cause = self.producer.first_error or f"{names} returned None or NaN. Is a `return` missing?"
            raise TreadleError(
                f"Over half of the completions had no score, {self._unscored_batches} batches in a row. {cause}"
            )

    def _take_stats(self) -> dict[str, float]:
        """Return the producer's counts and times since the last batch, and reset them."""
        stats = self.producer.stats
        self.producer.stats = defaultdict(float)
        metrics: dict[str, float] = {f"pipeline/{name}": int(stats[name]) for name in ("retries", "restarts")}
        metrics |= {f"time/{name}": stats[name] for name in ("trainer_wait", "sampler_wait", "sync")}
        if stats["groups"]:
            metrics["time/reward"] = stats["reward"] / stats["groups"]
        if stats["tokens"]:
            metrics["time/sampled_tokens_per_second"] = stats["tokens"] / stats["sampling"]
        return metrics


def _all_zero(rewards: Array) -> bool:
    """Return whether a group has scores, and all of them are 0."""
    return not np.isnan(rewards).all() and not (np.abs(rewards) > 1e-6).any()
