"""What the loop asks of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol

from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure


class Scorer(Protocol):
    """Runs the policy or the frozen reference without gradients. All ranks must call it alike."""

    @property
    def together(self) -> int:
        """How many samples make a row."""

    def visit(self, packs: Sequence[Pack], visit: Callable[[Pack, Head], None], *, reference: bool) -> None:
        """On this rank's packs."""

    def log_probs(self, samples: Sequence[Sample], *, reference: bool) -> list[float]:
        """The sum over each sample's targets, on every rank."""


@dataclass(frozen=True)
class Needs:
    reference: bool = False  # the frozen model that `objective.reference` names
    cached: bool = False  # it is needed only by `cache`
    dropout: bool = True
    balance: bool = True  # a mixture's balance loss, unless the recipe says otherwise
    blocks: bool = False  # attention by blocks, both ways
    every_gradient: bool = False  # a trained weight that gets none is an error
    family: int = 1  # samples that have the same prompt
    shares: bool = True  # prefixes are computed once


class Objective(ABC):
    """The loss is a sum of named terms. Each is summed over packs and ranks, and divided once, so no split shows."""

    needs = Needs()
    _frozen: Mapping[tuple[Sample, ...], Head] = MappingProxyType({})

    def __str__(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Each term's divisor, counted over all the samples of the step."""

    @abstractmethod
    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        """Each term's sum over one pack. A `Measure` is a metric, and no part of the loss."""

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        """Called on every rank before the step's first `terms`."""
        like = next(iter(self._frozen.values()), None)
        self._frozen = {}

        def keep(pack: Pack, head: Head) -> None:
            nonlocal like
            like = head.detached(like)
            self._frozen = {**self._frozen, pack.samples: like}

        if self.needs.reference:
            scorer.visit(packs, keep, reference=True)

    def reference(self, pack: Pack) -> Head:
        """The frozen model's head for this pack. Only its hidden states have been kept, and not its logits."""
        return self._frozen[pack.samples]

    def cache(self, steps: Iterable[Sequence[Sample]], scorer: Scorer) -> None:  # noqa: B027
        """Called once, with the samples of all steps and evaluations, if `needs.cached`."""

    def adds_nothing(self, sample: Sample) -> bool:
        """Such a sample counts in the divisors, and need not be computed."""
        return False
