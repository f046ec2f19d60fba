"""A source yields optimizer steps. What a step holds depends on the recipe alone, never on the hardware."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.data.sample import Sample
from treadle.recipe.settings import Recipe

LOOKAHEAD = 256  # how many rows ahead are searched for one that fills the rest of a step's token budget
Position = dict[str, Any]  # where a source stands, as JSON for a checkpoint
SampleVariation = Callable[[Sample, int, int], list[Sample]]  # what a row becomes, given the epoch and the row's number


@dataclass(frozen=True)
class Step:
    """All the samples of one optimizer step, on all ranks."""

    samples: Sequence[Sample]
    # The source's position once this step is trained, however far it has read ahead. None if it cannot be saved.
    position: Position | None
    metrics: Mapping[str, float] = field(default_factory=dict)  # from the source itself
    completions: Sequence[Mapping[str, Any]] = ()  # RL's completions, for the run folder
    rewarded: bool = False  # a new batch of scored rollouts, whose metrics count those that the trainer skips

    @property
    def tokens(self) -> int:
        return sum(map(len, self.samples))

    @property
    def trained_tokens(self) -> int:
        return sum(sample.trained for sample in self.samples)

    def counts(self, sources: Sequence[str]) -> dict[str, int]:
        """Return the step's samples and tokens from each path of `data.train`, as metrics."""
        counts = {}
        for index, name in enumerate(sources):
            lengths = [len(sample) for sample in self.samples if sample.source == index]
            counts[f"data/{name}/samples"] = len(lengths)
            counts[f"data/{name}/tokens"] = sum(lengths)
        return counts


class Source(Protocol):
    """Where the training loop gets its steps: a data set, a stream, or RL's rollouts."""

    @property
    def total(self) -> int:
        """The number of steps in the run."""

    @property
    def independent(self) -> bool:
        """Whether the next step can be prepared, in another thread, before the current one is trained."""

    def steps(self, position: Position | None) -> Iterator[Step]:
        """Yield the steps that follow a saved position, or all steps for None. It never ends."""


def unvaried(sample: Sample, epoch: int | None, index: int) -> list[Sample]:
    return [sample]


def permutation(key: Sequence[int], count: int) -> NDArray[np.int64]:
    """Return a random permutation of `range(count)`, seeded by `key`.

    NumPy keeps its bit generators stable across versions, but not its shuffles, so this sorts raw random bits.
    """
    return np.argsort(np.random.PCG64(key).random_raw(count), kind="stable")


def epoch_order(recipe: Recipe, sizes: Sequence[int], epoch: int) -> NDArray[np.int64]:
    """Return the order of the rows in an epoch. `sizes` has the number of rows in each path of `data.train`.

    If the paths have weights, an epoch keeps its length and each path fills its weight's share of it, evenly spread.
    Each path then cycles through its own rows, independently of the epochs.
    """
    seed = recipe.train.seed
    total = sum(sizes)
    weights = [file.weight or 0 for file in recipe.data.train]
    if len(sizes) == 1 or not any(weights):
        return permutation([seed, epoch], total) if recipe.data.shuffle else np.arange(total)
    rows = []
    times = []
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * total).astype(int)
    for source, (size, count) in enumerate(zip(sizes, np.diff(edges).tolist(), strict=True)):
        # This epoch takes the next `count` rows of the path's endless sequence of passes.
        passes = range(epoch * count // size, (epoch + 1) * count // size + 1)
        orders = [
            permutation([seed, n, source, 0, 1], size) if recipe.data.shuffle else np.arange(size) for n in passes
        ]
        start = epoch * count % size
        rows.append(sum(sizes[:source]) + np.concatenate(orders)[start : start + count])
        times.append((np.arange(count) + 0.5) / max(1, count))
    return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]


def best_fit(sizes: ArrayLike, room: int) -> int | None:
    """Return the index of the largest size that fits in `room`, the first if several do, or None if none does."""
    fitting = np.where(np.less_equal(sizes, room), sizes, 0)
    return int(fitting.argmax()) if fitting.any() else None


class DataSource:
    """The steps of a data set, epoch after epoch. A step never spans two epochs, so an epoch's last may be short."""

    independent = True

    def __init__(
        self,
        samples: Sequence[Sample],
        lengths: ArrayLike,
        recipe: Recipe,
        sizes: Sequence[int] = (),
        vary: SampleVariation | None = None,
    ) -> None:
        """`sizes` has the number of samples in each of the recipe's paths."""
        self.samples = samples
        self.recipe = recipe
        self.vary = vary or unvaried
        self.samples_in_row = recipe.objective.samples_in_row
        self.sizes = [size // self.samples_in_row for size in sizes or [len(samples)]]
        self.lengths = np.reshape(lengths, (-1, self.samples_in_row)).sum(1)
        self.total = recipe.train.steps or self._steps_in(recipe.train.epochs or 1)

    def steps(self, position: Position | None) -> Iterator[Step]:
        """Yield the steps that follow a saved position, or all steps for None."""
        first_epoch = position["epoch"] if position else 0
        done = position["sample"] if position else 0  # rows of the epoch that are already trained
        for epoch, order, ends in self._epochs(first_epoch):
            for end in ends:
                if end > done:
                    yield Step(self._samples_of(order[done:end].tolist(), epoch), {"epoch": epoch, "sample": end})
                    done = end
            done = 0

    def _samples_of(self, rows: list[int], epoch: int) -> list[Sample]:
        samples = []
        for row in rows:
            for index in range(row * self.samples_in_row, (row + 1) * self.samples_in_row):
                samples += self.vary(self.samples[index], epoch, row)
        return samples

    def _epochs(self, first: int) -> Iterator[tuple[int, NDArray[np.int64], Sequence[int]]]:
        """Yield each epoch from `first` on: its number, its order of rows, and where each step ends in that order."""
        done = 0  # steps so far, which set the token budget during the batch size's warm-up
        batch = self.recipe.batch
        for epoch in itertools.count():
            if epoch >= first or done < batch.warmup:
                order = epoch_order(self.recipe, self.sizes, epoch)
                if batch.tokens:
                    ends = self._step_ends_by_tokens(order, done)
                else:
                    size = batch.rows or 1
                    ends = [*range(size, len(order), size), len(order)]
                done += len(ends)
                if epoch >= first:
                    yield epoch, order, ends

    def _step_ends_by_tokens(self, order: NDArray[np.int64], done: int) -> list[int]:
        """Cut an epoch into steps by the token budget, and return where each ends. `done` steps came before it.

        With shuffling, a row from a little further on may fill the gap at a step's end. That changes `order` in place.
        """
        lengths = self.lengths[order]
        ends: list[int] = []
        end = 0
        while end < len(order):
            room = self.recipe.batch.budget(done + len(ends))
            cumulative = np.cumsum(lengths[end : end + max(1, room // 2)])
            count = max(1, int(np.searchsorted(cumulative, room, "right")))
            end = end + count
            room = room - cumulative[count - 1]
            while self.recipe.data.shuffle:
                later = best_fit(lengths[end : end + LOOKAHEAD], room)
                if later is None:
                    break
                for values in (order, lengths):
                    values[[end, end + later]] = values[[end + later, end]]
                room = room - lengths[end]
                end = end + 1
            ends.append(end)
        return ends

    def _steps_in(self, epochs: float) -> int:
        """Return the number of steps in a number of epochs, which may be fractional."""
        steps = 0
        for epoch, _, ends in itertools.islice(self._epochs(0), math.ceil(epochs)):
            fraction = min(1, epochs - epoch)
            steps += math.ceil(round(fraction * len(ends), 6))
        return max(1, steps)
