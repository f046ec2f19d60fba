"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from treadle.data.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.tally import Measure


class Scorer(Protocol):
    def __call__(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        """Run the policy or the frozen reference on this rank's packs, without gradients."""


@dataclass(frozen=True)
class Needs:
    reference: bool = False  # the frozen starting model
    dropout: bool = True
    balance: bool = True  # a mixture's balance loss, unless the recipe says otherwise
    blocks: bool = False  # attention by blocks, both ways
    every_gradient: bool = False  # a trained weight that gets none is an error
    family: int = 1  # samples that share a prefix


class Objective(ABC):
    """The loss is a sum of named terms. Each is summed over packs and ranks, and divided once, so no split shows."""

    needs = Needs()

    def __str__(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Each term's divisor, counted over all the samples of the step."""

    @abstractmethod
    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        """Each term's sum over one pack. A `Measure` is a metric, and no part of the loss."""

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], score: Scorer) -> None:  # noqa: B027
        """Called on every rank before the step's first `terms`."""

    def adds_nothing(self, sample: Sample) -> bool:
        """Such a sample counts in the divisors, and need not be computed."""
        return False
