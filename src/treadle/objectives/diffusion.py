"""Masked diffusion: cross-entropy at the masked places, and dParallel's confidence loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.data.noise import RESPONSE
from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective
from treadle.recipe.objectives.diffusion import DiffusionSettings


class Diffusion(Objective):
    """A sample's weights already hold its part of the normalisation."""

    needs = Needs(balance=False, blocks=True, every_gradient=True)

    def __init__(self, settings: DiffusionSettings) -> None:
        self.settings = settings

    def __str__(self) -> str:
        s = self.settings
        blocks = f"blocks of {s.block_size}" if s.block_size else "whole sequences"
        confidence = f" + {s.confidence_loss:g} x confidence" if s.confidence_loss else ""
        return (
            f"diffusion on {blocks} ({'shifted, ' if s.shift else ''}{s.fill} fill, by {s.normalisation}){confidence}"
        )

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        counts = {
            "sample": sum(sample.trained > 0 for sample in samples),
            "token": sum(sample.trained for sample in samples),
            "elbo": sum(float(sample.values[RESPONSE][0]) for sample in samples),
        }
        confidence = {"confidence": counts["sample"]} if self.settings.confidence_loss else {}
        return {"cross_entropy": counts[self.settings.normalisation], **confidence}

    def adds_nothing(self, sample: Sample) -> bool:
        return not sample.trained

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        if not self.settings.confidence_loss:
            return {"cross_entropy": head.cross_entropy(pack.weights)}
        scores = head.scores()
        temperature = self.settings.confidence_temperature
        entropy = (scores if temperature == 1 else head.scores(temperature)).entropy
        correct = scores.correct.detach()
        means = pack.sums(entropy * correct) / torch.clamp(pack.sums(correct), min=1)
        return {
            "cross_entropy": -(pack.weights * scores.log_probs).sum(),
            "confidence": self.settings.confidence_loss * means.sum(),
            "accuracy": Measure(correct),
        }
