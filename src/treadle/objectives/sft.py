"""Supervised tuning, and its relatives DFT and ASFT."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.distill import kl_divergence
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective
from treadle.recipe.objectives.sft import AsftSettings, SftSettings


class Sft(Objective):
    """Cross-entropy, DFT or ASFT, averaged over the step's supervised tokens.

        sft:  -lp
        dft:  -lp * stop_gradient(exp(lp))
        asft: dft + alpha * KL(q || p)

    lp is the target's log-probability, p the model's distribution and q the reference's. Each may add

        z_loss * logsumexp(logits)^2

    A message's weight scales its tokens, and leaves their count as it is.
    """

    def __init__(self, settings: SftSettings | AsftSettings) -> None:
        self.settings = settings
        self.alpha = settings.alpha if isinstance(settings, AsftSettings) else 0
        self.needs = Needs(reference=self.alpha > 0)
        self.main_term = "cross_entropy" if settings.name == "sft" else "dft"
        weights = {"kl": self.alpha, "z_loss": settings.z_loss}
        self.extra_terms = {name: weight for name, weight in weights.items() if weight}

    def __str__(self) -> str:
        main = "sft" if self.settings.name == "sft" else "dft"
        extras = [f"{weight:g} x {name}" for name, weight in self.extra_terms.items()]
        return " + ".join([main, *extras])

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return dict.fromkeys([self.main_term, *self.extra_terms], sum(sample.trained for sample in samples))

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        if self.main_term == "cross_entropy" and not self.extra_terms:
            return {self.main_term: head.cross_entropy(pack.weights)}
        reference = self.reference(pack) if self.alpha else None
        return {**head.sums(self._token_losses, pack.weights, reference)}

    def _token_losses(self, logits: Tensor, targets: Tensor, frozen: Tensor | None) -> dict[str, Tensor]:
        log_probs = logits.log_softmax(-1)
        loss = F.nll_loss(log_probs, targets, reduction="none")
        if self.main_term == "dft":
            loss = loss * (-loss).exp().detach()
        terms = {self.main_term: loss}
        if frozen is not None:
            size = min(logits.shape[1], frozen.shape[1])  # models of one tokenizer may pad their heads differently
            shared = log_probs if size == logits.shape[1] else logits[:, :size].log_softmax(-1)
            terms["kl"] = self.alpha * kl_divergence(frozen[:, :size].log_softmax(-1), shared)
        if self.settings.z_loss:
            terms["z_loss"] = self.settings.z_loss * logits.logsumexp(-1).square()
        return terms
