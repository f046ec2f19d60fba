"""Sources cut samples into optimizer steps. Nothing here depends on the hardware."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from treadle.data.sample import Sample
from treadle.recipe.settings import Recipe

Position = dict[str, Any]  # JSON
Vary = Callable[[Sample, int, int], list[Sample]]  # what a row becomes, given the epoch and the row's number


@dataclass(frozen=True)
class Step:
    """All the samples of one optimizer step, on all ranks."""

    samples: Sequence[Sample]
    # Where the source stands once this step is trained, however far it has been read ahead. None if it cannot be saved.
    position: Position | None
    metrics: Mapping[str, float] = field(default_factory=dict)  # the source's own
    completions: Sequence[Mapping[str, Any]] = ()  # for the run folder

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    @property
    def trained_tokens(self) -> int:
        return sum(sample.trained for sample in self.samples)


class Source(Protocol):
    @property
    def total(self) -> int:
        """The number of steps in the run."""

    @property
    def independent(self) -> bool:
        """Whether a step can be made, in another thread, before the last one is trained."""

    def steps(self, position: Position | None) -> Iterator[Step]:
        """The steps that follow a saved position, without end."""


def order_of(recipe: Recipe, count: int, epoch: int) -> list[int]:
    if not recipe.data.shuffle:
        return list(range(count))
    # numpy promises a stable stream for its bit generators, but not for its shuffles.
    return np.argsort(np.random.PCG64([recipe.train.seed, epoch]).random_raw(count), kind="stable").tolist()


class DataSource:
    """Epoch after epoch of a data set. A step never spans two, so an epoch's last step may be short."""

    independent = True

    def __init__(self, samples: Sequence[Sample], recipe: Recipe, vary: Vary | None = None) -> None:
        self.recipe, width = recipe, recipe.objective.samples_in_row
        self.rows = [samples[start : start + width] for start in range(0, len(samples), width)]
        self.vary: Vary = vary or (lambda sample, epoch, index: [sample])
        self.total = recipe.train.steps or self._steps_in(recipe.train.epochs or 1)

    def steps(self, position: Position | None) -> Iterator[Step]:
        first, done = (position["epoch"], position["sample"]) if position else (0, 0)
        for epoch in itertools.count(first):
            order = self._order(epoch)
            for end in self._ends(order):
                if end > done:
                    samples = [
                        sample for i in order[done:end] for one in self.rows[i] for sample in self.vary(one, epoch, i)
                    ]
                    yield Step(samples, {"epoch": epoch, "sample": end})
                    done = end
            done = 0

    def all_samples(self) -> list[Sequence[Sample]]:
        """Those of each step of the run."""
        return [step.samples for step in itertools.islice(self.steps(None), self.total)]

    def _order(self, epoch: int) -> list[int]:
        return order_of(self.recipe, len(self.rows), epoch)

    def _ends(self, order: list[int]) -> list[int]:
        batch, ends, held = self.recipe.batch, [], 0
        for place, index in enumerate(order):
            size = sum(map(len, self.rows[index])) if batch.tokens else 1
            if held and held + size > (batch.tokens or batch.rows or 1):
                ends.append(place)
                held = 0
            held += size
        return [*ends, len(order)]

    def _steps_in(self, epochs: float) -> int:
        shares = [min(1, epochs - epoch) for epoch in range(math.ceil(epochs))]
        counts = [round(share * len(self._ends(self._order(epoch))), 6) for epoch, share in enumerate(shares)]
        return max(1, sum(map(math.ceil, counts)))
