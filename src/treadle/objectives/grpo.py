"""GRPO and its relatives. `docs/rl.md` has the formulas.

A token has up to four log-probabilities: `lp` under the policy, `old` under the weights that first met its batch,
`sampled` as the sampler recorded it (NaN if it did not), and `reference` under the reference model.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Kind, Measure
from treadle.objectives.objective import Needs, Objective, Scorer
from treadle.recipe.objectives.grpo import CLIPPED, GrpoSettings

ADVANTAGE, SAMPLED = "advantage", "sampled"  # a sample's values


class Grpo(Objective):
    def __init__(self, settings: GrpoSettings) -> None:
        self.settings = settings
        family = settings.num_generations
        shares = settings.shared_prompt
        self.needs = Needs(reference=settings.beta > 0, dropout=False, balance=False, family=family, shares=shares)
        # Kept through a batch's steps, whose packs are the same.
        self._batch: Sequence[Sample] = ()
        self._old: dict[tuple[Sample, ...], Tensor] = {}
        self._reference: dict[tuple[Sample, ...], Tensor] = {}

    def __str__(self) -> str:
        return f"grpo ({self.settings.loss_type})" + (f" + {self.settings.beta:g} x KL" if self.settings.beta else "")

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        count = sum(sample.trained for sample in samples)
        if self.settings.loss_type in ("grpo", "sapo", "luspo"):
            count = len(samples)
        elif self.settings.loss_type == "dr_grpo":
            count = len(samples) * self.settings.max_completion_length
        return dict.fromkeys(["policy", "kl_penalty"] if self.settings.beta else ["policy"], count)

    def adds_nothing(self, sample: Sample) -> bool:
        idle = self.settings.skip_zero_advantage and not self.settings.beta and not sample.values[ADVANTAGE].any()
        return idle or not sample.trained

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        def keep(pack: Pack, head: Head) -> None:
            self._reference[pack.samples] = head.scores(self.settings.temperature).log_probs

        if samples is not self._batch:
            self._batch = samples
            self._old = {}
            self._reference = {}
            if self.settings.beta:
                scorer.visit(packs, keep, reference=True)

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        scores = head.scores(self.settings.temperature)
        if not pack.samples:
            return {"policy": scores.log_probs.sum()}
        old = self._old.setdefault(pack.samples, scores.log_probs.detach())
        terms = losses(self.settings, pack, scores.log_probs, old, self._reference.get(pack.samples))
        return {**terms, "entropy": Measure(scores.entropy)}


def losses(
    settings: GrpoSettings, pack: Pack, lp: Tensor, old: Tensor, reference: Tensor | None
) -> dict[str, Tensor | Measure]:
    advantage = pack.values[ADVANTAGE][pack.owners]
    sampled = pack.values[SAMPLED]
    known = ~sampled.isnan()
    lengths = pack.sums(torch.ones_like(old))[pack.owners]
    gap = (old - sampled).where(known, 0)  # never by a product, since NaN * 0 is NaN
    weight, modified = _correction(settings, pack, gap)
    measured = gaps(old, sampled)
    if settings.old == "sampler":
        old = sampled.where(known, lp.detach())
    change = lp - old
    whole = settings.importance_sampling_level == "sequence" or settings.loss_type == "luspo"
    ratio = (pack.sums(change)[pack.owners] / lengths if whole else change).exp()

    loss, low, high = _surrogate(settings, pack, lp, change, ratio, advantage, weight)
    if (threshold := settings.off_policy_mask_threshold) is not None:
        drift = pack.sums((sampled - lp.detach()).where(known, 0))[pack.owners] / lengths
        loss = loss.where((advantage >= 0) | (drift <= threshold), 0)
    share = 1 / lengths if settings.loss_type in ("grpo", "sapo") else 1
    terms: dict[str, Tensor | Measure] = {"policy": (loss * share).sum()}
    if reference is not None:
        kl = (reference - lp).expm1() - (reference - lp)
        kl = kl * change.exp() if settings.use_bias_correction_kl else kl
        terms |= {"kl_penalty": settings.beta * (kl * share).sum(), "kl": Measure(kl)}
    if settings.loss_type in CLIPPED or settings.loss_type == "cispo":
        shares = {"low": low, "high": high, "region": low | high}
        terms |= {f"clip_ratio/{name}_mean": Measure(clipped) for name, clipped in shares.items()}
    return terms | {
        **measured,
        "sampling/importance_sampling_ratio/min": Measure(weight, "min", known),
        "sampling/importance_sampling_ratio/mean": Measure(weight, "mean", known),
        "sampling/importance_sampling_ratio/max": Measure(weight, "max", known),
        "sampling/frac_modified_importance_sampling_ratio": Measure(modified, "mean", known),
    }


def gaps(trainer: Tensor, sampled: Tensor) -> dict[str, Measure]:
    gap = (trainer - sampled).abs()
    kinds = list[Kind](["mean", "max"])
    return {f"sampling/sampling_logp_difference/{kind}": Measure(gap, kind, ~sampled.isnan()) for kind in kinds}


def _correction(settings: GrpoSettings, pack: Pack, gap: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's weight, and whether it was out of range."""
    if settings.correction == "none" or settings.old == "sampler":
        return torch.ones_like(gap), torch.zeros_like(gap)
    raw = (pack.sums(gap)[pack.owners] if settings.correction.startswith("sequence") else gap).exp()
    clamped = raw.clamp(settings.correction_low, settings.correction_high)
    return clamped.where(clamped == raw, 0) if settings.correction.endswith("mask") else clamped, clamped != raw


def _surrogate(
    s: GrpoSettings, pack: Pack, lp: Tensor, change: Tensor, ratio: Tensor, advantage: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's weighted loss, and whether it is clipped from below and from above."""
    never = torch.zeros_like(advantage, dtype=torch.bool)
    if s.loss_type == "cispo":
        cap = 5.0 if s.epsilon_high is None else s.epsilon_high
        return -ratio.detach().clamp(max=cap) * advantage * lp * weight, never, (ratio > cap) & (advantage > 0)
    if s.loss_type == "sapo":
        tau = torch.where(advantage > 0, s.sapo_temperature_pos, s.sapo_temperature_neg)
        return -advantage * (4 / tau) * torch.sigmoid(tau * (ratio - 1)) * weight, never, never
    if s.loss_type == "vespo":
        floor = math.log(1e-8)
        kept = weight > 0
        logs = (change.detach().clamp(-20, 20) + weight.log().clamp(floor, 20)).where(kept, 0)
        total = pack.sums(logs).clamp(floor, 20)[pack.owners]
        power = torch.where(advantage >= 0, s.vespo_k_pos, s.vespo_k_neg)
        decay = torch.where(advantage >= 0, s.vespo_lambda_pos, s.vespo_lambda_neg)
        return -(power * total - decay * total.expm1()).exp() * advantage * lp * kept, never, never
    low = 1 - s.epsilon
    high = 1 + (s.epsilon if s.epsilon_high is None else s.epsilon_high)
    free = ratio if s.delta is None else ratio.clamp(max=s.delta)
    loss = -torch.minimum(free * advantage, ratio.clamp(low, high) * advantage)
    return loss * weight, (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
