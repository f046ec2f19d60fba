"""Which prompts go into each batch of rollouts, in an order that a checkpoint can resume."""

import functools
import math
from collections import deque
from collections.abc import Iterable, Sequence

from treadle.data.sources.source import Position, epoch_order
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe


def count_steps(recipe: Recipe, settings: RolloutSettings, prompts: int) -> int:
    """Return the run's optimizer steps. Every batch is full, so an epoch's last one runs into the next epoch."""
    batches = math.ceil(round((recipe.train.epochs or 1) * prompts / (recipe.batch.rows or 1), 6))
    return recipe.train.steps or max(1, batches) * settings.num_iterations


class PromptSchedule:
    """Chooses each batch's prompts: the next ones in the data, and those that are tried again for having no reward."""

    def __init__(
        self, recipe: Recipe, settings: RolloutSettings, sizes: Sequence[int], position: Position | None
    ) -> None:
        """`sizes` has the number of prompts in each of the recipe's paths."""
        self.settings = settings
        self.prompts = sum(sizes)
        self.batch_size = recipe.batch.rows or 1
        total_steps = count_steps(recipe, settings, self.prompts)
        self.reroll_from = max(1, math.floor(total_steps * settings.reroll_start_fraction))  # a step
        self._order = functools.lru_cache(1)(lambda epoch: epoch_order(recipe, sizes, epoch).tolist())
        saved = position or {}
        self.version: int = saved.get("version", 0)  # batches trained
        self.drawn: int = saved.get("drawn", 0)  # prompts taken from the data, over all epochs
        self.pending: deque[dict[str, list[int]]] = deque(saved.get("pending", ()))  # batches from `version` on
        self.reroll: deque[int] = deque(saved.get("reroll", ()))  # rows that wait to be tried again

    def rows(self, batch: int) -> list[int]:
        """Return a batch's rows. They are chosen once, when first asked for."""
        while self.version + len(self.pending) <= batch:
            self._choose_next()
        rows = self.pending[batch - self.version]
        return rows["fresh"] + rows["again"]

    def _choose_next(self) -> None:
        first_step = (self.version + len(self.pending)) * self.settings.num_iterations + 1
        rerolls = 0
        if first_step >= self.reroll_from:
            rerolls = min(self.batch_size, self.settings.reroll_max_groups, len(self.reroll))
        fresh = []
        for _ in range(self.batch_size - rerolls):
            epoch, index = divmod(self.drawn, self.prompts)
            fresh.append(self._order(epoch)[index])
            self.drawn += 1
        self.pending.append({"fresh": fresh, "again": [self.reroll.popleft() for _ in range(rerolls)]})

    def advance(self, unrewarded: Iterable[int]) -> int:
        """Mark the oldest batch as trained, and return how many of its prompts were being tried again.

        `unrewarded` has its rows whose rewards were all 0.
        """
        self.version += 1
        if self.settings.reroll_start_fraction < 1:
            self.reroll.extend(unrewarded)
        return len(self.pending.popleft()["again"])

    @property
    def position(self) -> Position:
        return {
            "version": self.version,
            "drawn": self.drawn,
            "pending": list(self.pending),
            "reroll": list(self.reroll),
        }
