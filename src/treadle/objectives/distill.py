"""Distillation: the student's distribution over each next token moves towards a teacher's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import FLOOR, Head
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective
from treadle.objectives.rollout_values import SAMPLED, sampler_gap
from treadle.recipe.objectives.distill import DistillSettings


def kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first || second) for each row of two tensors of log-probabilities."""
    return (first.exp() * (first.clamp(min=FLOOR) - second.clamp(min=FLOOR))).sum(-1)


class Distill(Objective):
    """The generalised Jensen-Shannon divergence of GKD, averaged over the step's supervised tokens.

        beta = 0:  KL(q || p)
        beta = 1:  KL(p || q)
        between:   beta * KL(q || m) + (1 - beta) * KL(p || m),  with m = beta * q + (1 - beta) * p

    p is the student's distribution and q the teacher's, both at `temperature`.
    """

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
        terms: dict[str, Tensor | Measure] = {**head.sums(self._token_losses, pack.weights, self.reference(pack))}
        if SAMPLED in pack.values:
            with torch.no_grad():
                terms |= sampler_gap(head.scores(self.settings.temperature).log_probs, pack.values[SAMPLED])
        return terms

    def _token_losses(self, logits: Tensor, targets: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        assert frozen is not None
        size = min(logits.shape[1], frozen.shape[1])  # models of one tokenizer may pad their heads differently
        student = (logits[:, :size] / self.settings.temperature).log_softmax(-1)
        teacher = (frozen[:, :size] / self.settings.temperature).log_softmax(-1)
        if self.beta == 0:
            return {"divergence": kl_divergence(teacher, student)}
        if self.beta == 1:
            return {"divergence": kl_divergence(student, teacher)}
        mixed = torch.logaddexp(teacher + math.log(self.beta), student + math.log(1 - self.beta))
        divergence = self.beta * kl_divergence(teacher, mixed) + (1 - self.beta) * kl_divergence(student, mixed)
        return {"divergence": divergence}
