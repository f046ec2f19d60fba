"""Distillation: the student's distribution over each next token moves towards a teacher's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import FLOOR, Head
from treadle.objectives.grpo import SAMPLED, gaps
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective
from treadle.recipe.objectives.distill import DistillSettings


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) of each row, from log-probabilities."""
    return (first.exp() * (first.clamp(min=FLOOR) - second.clamp(min=FLOOR))).sum(-1)


class Distill(Objective):
    def __init__(self, settings: DistillSettings) -> None:
        self.settings = settings
        self.beta = float(settings.on_policy) if settings.beta is None else settings.beta
        self.needs = Needs(reference=True, dropout=not settings.on_policy, family=settings.num_generations)

    def __str__(self) -> str:
        source = "its own samples" if self.settings.on_policy else "the data"
        return f"distill from {self.settings.teacher.name} on {source} (beta {self.beta:g})"

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"divergence": sum(sample.trained for sample in samples)}

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        terms: dict[str, Tensor | Measure] = {**head.sums(self._of_tokens, pack.weights, self.reference(pack))}
        if SAMPLED in pack.values:
            with torch.no_grad():
                terms |= gaps(head.scores(self.settings.temperature).log_probs, pack.values[SAMPLED])
        return terms

    def _of_tokens(self, logits: Tensor, targets: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        assert frozen is not None
        size = min(logits.shape[1], frozen.shape[1])  # models of one tokenizer may pad their heads differently
        student, teacher = ((z[:, :size] / self.settings.temperature).log_softmax(-1) for z in (logits, frozen))
        if self.beta in (0, 1):
            return {"divergence": divergence(student, teacher) if self.beta else divergence(teacher, student)}
        mixed = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        return {"divergence": self.beta * divergence(teacher, mixed) + (1 - self.beta) * divergence(student, mixed)}
