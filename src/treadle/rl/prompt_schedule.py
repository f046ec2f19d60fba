"""Which prompts each batch asks. A ticket is a running number: batch j has the tickets from j * P on."""

import functools
import math
from collections import deque
from collections.abc import Iterable, Sequence

from treadle.data.sources.source import Position, order_of
from treadle.recipe.sections.rl import RolloutSettings
from treadle.recipe.settings import Recipe


def count_steps(recipe: Recipe, settings: RolloutSettings, prompts: int) -> int:
    """Every batch is full, so an epoch's last one goes on into the next epoch."""
    batches = math.ceil(round((recipe.train.epochs or 1) * prompts / (recipe.batch.rows or 1), 6))
    return recipe.train.steps or max(1, batches) * settings.num_iterations


class PromptSchedule:
    def __init__(
        self, recipe: Recipe, settings: RolloutSettings, sizes: Sequence[int], position: Position | None
    ) -> None:
        """`sizes` has the number of prompts in each of the recipe's paths."""
        prompts = sum(sizes)
        self.settings = settings
        self.prompts = prompts
        self.size = recipe.batch.rows or 1
        self.reroll_from = max(1, math.floor(count_steps(recipe, settings, prompts) * settings.reroll_start_fraction))
        self._order = functools.lru_cache(1)(lambda epoch: order_of(recipe, sizes, epoch).tolist())
        saved = position or {}
        self.version: int = saved.get("version", 0)  # batches trained
        self.drawn: int = saved.get("drawn", 0)  # prompts taken from the data, over all epochs
        self.pending: deque[dict[str, list[int]]] = deque(saved.get("pending", ()))  # batches from `version` on
        self.reroll: deque[int] = deque(saved.get("reroll", ()))

    def rows(self, batch: int) -> list[int]:
        """They are chosen once, when first asked for."""
        while (coming := self.version + len(self.pending)) <= batch:
            due = coming * self.settings.num_iterations + 1 >= self.reroll_from
            count = min(self.size, self.settings.reroll_max_groups, len(self.reroll)) if due else 0
            places = [divmod(place, self.prompts) for place in range(self.drawn, self.drawn + self.size - count)]
            self.drawn += len(places)
            fresh = [self._order(epoch)[i] for epoch, i in places]
            again = [self.reroll.popleft() for _ in range(count)]
            self.pending.append({"fresh": fresh, "again": again})
        chosen = self.pending[batch - self.version]
        return chosen["fresh"] + chosen["again"]

    def retire(self, hopeless: Iterable[int]) -> int:
        """The oldest batch goes to the trainer. Returns how many of its prompts were asked again."""
        self.version += 1
        if self.settings.reroll_start_fraction < 1:
            self.reroll.extend(hopeless)
        return len(self.pending.popleft()["again"])

    @property
    def position(self) -> Position:
        return {
            "version": self.version,
            "drawn": self.drawn,
            "pending": list(self.pending),
            "reroll": list(self.reroll),
        }
