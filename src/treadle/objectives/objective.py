"""What the loop asks of an objective."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from treadle.data.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head


class Objective(Protocol):
    """The loss is a sum of named terms. Each is summed over packs and ranks, and divided once, so no split shows."""

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Each term's divisor, counted over all the samples of the step."""

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor]:
        """Each term's sum over one pack."""
