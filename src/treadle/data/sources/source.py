"""Sources cut samples into optimizer steps. Nothing here depends on the hardware."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from treadle.data.sample import Sample
from treadle.recipe.settings import Recipe

LOOKAHEAD = 256  # rows among which a token budget's last gap is filled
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

    def counts(self, sources: Sequence[str]) -> dict[str, int]:
        own = {name: [len(s) for s in self.samples if s.source == index] for index, name in enumerate(sources)}
        return {
            f"data/{name}/{what}": count(own[name])
            for name in own
            for what, count in (("samples", len), ("tokens", sum))
        }


class Source(Protocol):
    @property
    def total(self) -> int:
        """The number of steps in the run."""

    @property
    def independent(self) -> bool:
        """Whether a step can be made, in another thread, before the last one is trained."""

    def steps(self, position: Position | None) -> Iterator[Step]:
        """The steps that follow a saved position, without end."""


def unvaried(sample: Sample, epoch: int | None, index: int) -> list[Sample]:
    return [sample]


def drawn(key: Sequence[int], count: int) -> NDArray[np.int64]:
    """A permutation. numpy promises a stable stream for its bit generators, but not for its shuffles."""
    return np.argsort(np.random.PCG64(key).random_raw(count), kind="stable")


def order_of(recipe: Recipe, sizes: Sequence[int], epoch: int) -> NDArray[np.int64]:
    """An epoch's rows. `sizes` has the number in each of the recipe's paths.

    With weights an epoch is as long, but each path goes through its rows at its own pace, evenly spread.
    """
    seed = recipe.train.seed
    total = sum(sizes)
    weights = [file.weight or 0 for file in recipe.data.train]
    if len(sizes) == 1 or not any(weights):
        return drawn([seed, epoch], total) if recipe.data.shuffle else np.arange(total)
    rows = []
    times = []
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * total).astype(int)
    for source, (size, count) in enumerate(zip(sizes, np.diff(edges).tolist(), strict=True)):
        passes = range(epoch * count // size, (epoch + 1) * count // size + 1)
        own = [drawn([seed, n, source, 0, 1], size) if recipe.data.shuffle else np.arange(size) for n in passes]
        rows.append(sum(sizes[:source]) + np.concatenate(own)[epoch * count % size :][:count])
        times.append((np.arange(count) + 0.5) / max(1, count))
    return np.concatenate(rows)[np.argsort(np.concatenate(times), kind="stable")]


def best_fit(sizes: ArrayLike, room: int) -> int | None:
    """The first of the largest that fit."""
    fitting = np.where(np.less_equal(sizes, room), sizes, 0)
    return int(fitting.argmax()) if fitting.any() else None


class DataSource:
    """Epoch after epoch of a data set. A step never spans two, so an epoch's last step may be short."""

    independent = True

    def __init__(
        self,
        samples: Sequence[Sample],
        lengths: ArrayLike,
        recipe: Recipe,
        sizes: Sequence[int] = (),
        vary: Vary | None = None,
    ) -> None:
        """`sizes` has the number of samples in each of the recipe's paths."""
        self.samples = samples
        self.recipe = recipe
        self.vary = vary or unvaried
        self.width = recipe.objective.samples_in_row
        self.sizes = [size // self.width for size in sizes or [len(samples)]]
        self.lengths = np.reshape(lengths, (-1, self.width)).sum(1)
        self.total = recipe.train.steps or self._steps_in(recipe.train.epochs or 1)

    def steps(self, position: Position | None) -> Iterator[Step]:
        first, done = (position["epoch"], position["sample"]) if position else (0, 0)
        for epoch, order, ends in self._epochs(first):
            for end in ends:
                if end > done:
                    rows = (
                        (row, row * self.width + part) for row in order[done:end].tolist() for part in range(self.width)
                    )
                    samples = [sample for row, at in rows for sample in self.vary(self.samples[at], epoch, row)]
                    yield Step(samples, {"epoch": epoch, "sample": end})
                    done = end
            done = 0

    def _epochs(self, first: int) -> Iterator[tuple[int, NDArray[np.int64], Sequence[int]]]:
        """Each with its order, and where its steps end in that."""
        done = 0
        batch = self.recipe.batch
        for epoch in itertools.count():
            if epoch >= first or done < batch.warmup:
                order = order_of(self.recipe, self.sizes, epoch)
                size = batch.rows or 1
                ends = self._filled(order, done) if batch.tokens else [*range(size, len(order), size), len(order)]
                done += len(ends)
                if epoch >= first:
                    yield epoch, order, ends

    def _filled(self, order: NDArray[np.int64], done: int) -> list[int]:
        """In a shuffled order, rows from a little further on move up to fill the gap at a step's end."""
        lengths = self.lengths[order]
        ends = list[int]()
        end = 0
        while end < len(order):
            room = self.recipe.batch.budget(done + len(ends))
            held = np.cumsum(lengths[end : end + max(1, room // 2)])
            count = max(1, int(np.searchsorted(held, room, "right")))
            end = end + count
            room = room - held[count - 1]
            while self.recipe.data.shuffle and (later := best_fit(lengths[end : end + LOOKAHEAD], room)) is not None:
                for values in (order, lengths):
                    values[[end, end + later]] = values[[end + later, end]]
                end, room = end + 1, room - lengths[end]
            ends.append(end)
        return ends

    def _steps_in(self, epochs: float) -> int:
        whole = itertools.islice(self._epochs(0), math.ceil(epochs))
        return max(1, sum(math.ceil(round(min(1, epochs - epoch) * len(ends), 6)) for epoch, _, ends in whole))
