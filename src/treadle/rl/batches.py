"""Rank 0's side of the source: it issues tickets as far ahead as staleness allows, and makes steps of scored groups."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from treadle.data.sources.prepare import Prepared
from treadle.data.sources.source import Position, Step
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe
from treadle.rl import metrics
from treadle.rl.advantages import advantages
from treadle.rl.producer import Group, Producer, Ticket
from treadle.rl.prompt_schedule import PromptSchedule
from treadle.rl.replay import Replay, rollout_of, sample_of
from treadle.runtime.errors import TreadleError

MOST_UNSCORED = 3  # batches in a row, of which over half has no score


class Batches:
    def __init__(
        self,
        recipe: Recipe,
        settings: RolloutSettings,
        producer: Producer,
        data: Prepared,
        position: Position | None,
        say: Callable[[str], None],
    ) -> None:
        self.settings = settings
        self.producer = producer
        self.data = data
        self.say = say
        self.tickets = PromptSchedule(recipe, settings, data.sizes, position)
        self.replay = Replay(settings, recipe.train.seed, (position or {}).get("replay", ()))
        self._tokens: int = (position or {}).get("tokens", 0)
        self._issued: dict[int, list[Future[Group]]] = {}
        self._first_error: str | None = None
        self._unscored = 0

    def issue(self, held: int) -> None:
        """`held` is the version that the sampler has."""
        last = min(held + self.settings.max_staleness, self.producer.total // self.settings.num_iterations - 1)
        for batch in range(self.tickets.version + len(self._issued), last + 1):
            rows = enumerate(self.tickets.rows(batch), batch * self.tickets.size)
            self._issued[batch] = self.producer.issue(
                [ticket(self.data, *pair, self.settings.num_generations) for pair in rows]
            )

    def take(self) -> Step | None:
        """The next batch, or None if the sampler needs its weights again first."""
        version = self.tickets.version
        rewards = self.producer.rewards
        began = time.monotonic()
        groups = self.producer.collect(self._issued[version])
        self.producer.spent["trainer_wait"] += time.monotonic() - began
        if groups is None:
            return None
        del self._issued[version]
        found = metrics.describe(groups, self.producer)
        self._watch_errors(groups, found.get("pipeline/unscored", 0))

        values = np.stack([group.scored.rewards for group in groups])
        given = advantages(values, rewards.weights, self.settings)
        fresh = [
            [rollout_of(*pair, self.settings) for pair in zip(group.episodes, row, strict=True)]
            for group, row in zip(groups, given.tolist(), strict=True)
        ]
        mixed = self.replay.mix(fresh, values, version)
        samples = [sample_of(rollout) for group in mixed for rollout in group]
        zeros = [not np.isnan(group).all() and not (np.abs(group) > 1e-6).any() for group in values]
        rerolled = self.tickets.retire(row for row, zero in zip(self.tickets.rows(version), zeros, strict=True) if zero)
        self._tokens += sum(len(e.context) + len(e.tokens) for group in groups for e in group.episodes)

        lags = [version - group.version for group in groups]
        found |= {
            **({"frac_reward_zero_std": float((~given.any(1)).mean())} if rewards.names else {}),
            "num_tokens": self._tokens,
            "pipeline/lag_mean": sum(lags) / len(lags),
            "pipeline/lag_max": max(lags),
            "pipeline/queue_depth": sum(future.done() for batch in self._issued.values() for future in batch),
            "pipeline/replayed": sum(old is not new for old, new in zip(fresh, mixed, strict=True)),
            "pipeline/rerolled": rerolled,
            **self._spending(),
        }
        position = {**self.tickets.position, "tokens": self._tokens, "replay": list(self.replay.entries)}
        return Step(samples, position, found, metrics.records(groups[: self.settings.log_groups], given, rewards))

    def _watch_errors(self, groups: Sequence[Group], unscored: float) -> None:
        if not self._first_error and (errors := [error for group in groups for error in group.scored.errors]):
            self._first_error = errors[0]
            self.say(f"{errors[0]}\nSuch completions are not trained on. pipeline/unscored counts them.")
        self._unscored = self._unscored + 1 if unscored > len(groups) * self.settings.num_generations / 2 else 0
        if self._unscored == min(MOST_UNSCORED, self.producer.total // self.settings.num_iterations):
            cause = self._first_error or "The rewards returned None or NaN."
            raise TreadleError(f"Over half of the completions had no score, {self._unscored} batches in a row. {cause}")

    def _spending(self) -> dict[str, float]:
        spent = self.producer.spent
        self.producer.spent = defaultdict(float)
        return {
            "pipeline/retries": int(spent["retries"]),
            "pipeline/restarts": int(spent["restarts"]),
            **{f"time/{name}": spent[name] for name in ("trainer_wait", "sampler_wait", "sync")},
            **({"time/reward": spent["reward"] / spent["groups"]} if spent["groups"] else {}),
            **({"time/sampled_tokens_per_second": spent["tokens"] / spent["sampling"]} if spent["tokens"] else {}),
        }


def ticket(data: Prepared, name: object, row: int, count: int) -> Ticket:
    return Ticket(name, data.prompts[row], data.samples[row].tokens.tolist(), count)
