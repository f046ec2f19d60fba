"""Supervised tuning, and its relatives DFT and ASFT."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.distill import divergence
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective
from treadle.recipe.objectives.sft import AsftSettings, SftSettings


class Sft(Objective):
    """Each term is per supervised token. Weights scale tokens, and leave the count as it is."""

    def __init__(self, settings: SftSettings | AsftSettings) -> None:
        self.settings = settings
        self.alpha = settings.alpha if isinstance(settings, AsftSettings) else 0
        self.needs = Needs(reference=self.alpha > 0)
        self.main = "cross_entropy" if settings.name == "sft" else "dft"
        self.more = {name: weight for name, weight in (("kl", self.alpha), ("z_loss", settings.z_loss)) if weight}

    def __str__(self) -> str:
        return " + ".join(
            [self.settings.name.replace("asft", "dft"), *(f"{w:g} x {name}" for name, w in self.more.items())]
        )

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return dict.fromkeys([self.main, *self.more], sum(sample.trained for sample in samples))

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        if self.main == "cross_entropy" and not self.more:
            return {self.main: head.cross_entropy(pack.weights)}
        return {**head.sums(self._of_tokens, pack.weights, self.reference(pack) if self.alpha else None)}

    def _of_tokens(self, logits: Tensor, targets: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        log_probs = logits.log_softmax(-1)
        loss = F.nll_loss(log_probs, targets, reduction="none")
        terms = {self.main: loss if self.main == "cross_entropy" else loss * (-loss).exp().detach()}
        if frozen is not None:
            size = min(logits.shape[1], frozen.shape[1])  # models of one tokenizer may pad their heads differently
            shared = log_probs if size == logits.shape[1] else logits[:, :size].log_softmax(-1)
            terms["kl"] = self.alpha * divergence(frozen[:, :size].log_softmax(-1), shared)
        if self.settings.z_loss:
            terms["z_loss"] = self.settings.z_loss * logits.logsumexp(-1).square()
        return terms
