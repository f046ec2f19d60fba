"""Supervised tuning."""

from collections.abc import Sequence

from torch import Tensor

from treadle.data.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.objective import Objective
from treadle.objectives.tally import Measure


class Sft(Objective):
    """Cross-entropy per supervised token. Weights scale tokens, and leave the count as it is."""

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"cross_entropy": sum(sample.trained for sample in samples)}

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        return {"cross_entropy": head.cross_entropy(pack.weights)}
