"""GRPO and its relatives: DAPO, Dr. GRPO, GSPO, LUSPO, CISPO, SAPO and VESPO."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective, Scorer
from treadle.objectives.rollout_values import ADVANTAGE, BRANCH, EPISODE_TOKENS, SAMPLED, sampler_gap
from treadle.recipe.objectives.grpo import CLIPPED, GrpoSettings

LOG_FLOOR = math.log(1e-8)  # of vespo's weights


class Grpo(Objective):
    """A policy gradient on each completion's advantage within its group. A token's loss is

        w * surrogate(r, A) + beta * (exp(ref - lp) - (ref - lp) - 1)

        r = exp(lp - old)        the policy ratio
        w = exp(old - sampled)   the importance weight, clamped or masked as `correction` says

    A is the advantage. The token's log-probability is lp under the policy, old under the weights that first met its
    batch, sampled as the sampler recorded it, and ref under the reference. `use_bias_correction_kl` multiplies the KL
    term by the token's r. `_surrogate` has each `loss_type`.

    A sample is one branch of an episode. Whatever is counted or summed over a completion is taken over all the branches
    of its episode, so the way in which an episode is cut changes nothing.
    """

    def __init__(self, settings: GrpoSettings) -> None:
        self.settings = settings
        self.needs = Needs(
            reference=settings.beta > 0,
            dropout=False,
            balance=False,
            family=settings.num_generations,
            shares=settings.shared_prompt,
        )
        # Kept through a batch's steps, for each sample: their packs differ if one of them runs out of memory.
        self._batch: Sequence[Sample] | None = None
        self._is_first_step = False
        self._old: dict[Sample, Tensor] = {}
        self._reference: dict[Sample, Tensor] = {}
        self._elsewhere: dict[Sample, Tensor] = {}  # the sums of `_addends` over the other branches of its episode

    def __str__(self) -> str:
        return f"grpo ({self.settings.loss_type})" + (f" + {self.settings.beta:g} x KL" if self.settings.beta else "")

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        count = sum(sample.trained for sample in samples)
        episodes = sum(not sample.values[BRANCH].any() for sample in samples)
        if self.settings.loss_type in ("grpo", "sapo", "luspo"):
            count = episodes
        elif self.settings.loss_type == "dr_grpo":
            count = episodes * self.settings.max_completion_length
        return dict.fromkeys(["policy", "kl_penalty"] if self.settings.beta else ["policy"], count)

    def adds_nothing(self, sample: Sample) -> bool:
        if not sample.trained:
            return True
        return self.settings.skip_zero_advantage and not self.settings.beta and not sample.values[ADVANTAGE].any()

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        def keep(pack: Pack, head: Head) -> None:
            self._reference |= _by_sample(pack, head.scores(self.settings.temperature).log_probs)

        self._is_first_step = samples is not self._batch
        if self._is_first_step:
            self._batch = samples
            self._old = {}
            self._reference = {}
            if self.settings.beta:
                scorer.visit(packs, keep, reference=True)
        self._elsewhere = self._sum_other_branches(samples, packs, scorer)

    def _sum_other_branches(
        self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer
    ) -> dict[Sample, Tensor]:
        """Return each sample's `_elsewhere`, or nothing if the loss needs none.

        An episode's branches may be in any packs on any ranks, so this takes a forward pass without gradients.
        """
        width = len(_addends(self.settings, *torch.zeros(3, 0)))
        starts = [not sample.values[BRANCH].any() for sample in samples]
        if not width or all(start or self.adds_nothing(sample) for start, sample in zip(starts, samples, strict=True)):
            return {}

        def measure(pack: Pack, head: Head) -> Tensor:
            log_probs = head.scores(self.settings.temperature).log_probs
            if not pack.samples:
                return log_probs
            old = log_probs if self._is_first_step else _of_pack(pack, self._old)
            addends = _addends(self.settings, log_probs, old, pack.values[SAMPLED])
            return torch.stack([pack.sums(addend) for addend in addends.values()], 1)

        own = scorer.per_sample(samples, packs, measure, width, reference=False)
        episode = (torch.tensor(starts).cumsum(0) - 1).to(own.device, non_blocking=True)
        totals = torch.zeros_like(own).index_add(0, episode, own)
        return dict(zip(samples, totals[episode] - own, strict=True))

    def discard(self) -> None:
        if self._is_first_step:  # a later step must keep them, since the weights that gave them are gone
            self._batch = None
            self._old = {}
            self._reference = {}

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        scores = head.scores(self.settings.temperature)
        if not pack.samples:
            return {"policy": scores.log_probs.sum()}
        if self._is_first_step:
            self._old |= _by_sample(pack, scores.log_probs.detach())
        old = _of_pack(pack, self._old)
        reference = _of_pack(pack, self._reference) if self.settings.beta else None
        elsewhere = torch.stack([self._elsewhere[sample] for sample in pack.samples]) if self._elsewhere else None
        terms = losses(self.settings, pack, scores.log_probs, old, reference, elsewhere)
        return {**terms, "entropy": Measure(scores.entropy)}


def _by_sample(pack: Pack, values: Tensor) -> dict[Sample, Tensor]:
    """Split a value for each of a pack's targets among its samples."""
    if not pack.samples:
        return {}
    return dict(zip(pack.samples, values.split([sample.trained for sample in pack.samples]), strict=True))


def _of_pack(pack: Pack, by_sample: Mapping[Sample, Tensor]) -> Tensor:
    return torch.cat([by_sample[sample] for sample in pack.samples])


def losses(
    settings: GrpoSettings,
    pack: Pack,
    log_probs: Tensor,
    old: Tensor,
    reference: Tensor | None,
    elsewhere: Tensor | None = None,
) -> dict[str, Tensor | Measure]:
    """Return a pack's terms and metrics. Each tensor of log-probabilities is [targets].

    `elsewhere` is [samples, addends]: the sums of `_addends` over the other branches of each sample's episode.
    """
    advantage = pack.values[ADVANTAGE][pack.owners]
    lengths = pack.values[EPISODE_TOKENS][pack.owners].to(old.dtype)
    sampled = pack.values[SAMPLED]
    known = ~sampled.isnan()
    totals = {}  # of each target's episode
    for index, (name, addend) in enumerate(_addends(settings, log_probs.detach(), old, sampled).items()):
        sums = pack.sums(addend)
        totals[name] = (sums if elsewhere is None else sums + elsewhere[:, index])[pack.owners]

    weight, out_of_range = _importance_weight(settings, totals.get("gap", _gap(old, sampled)))
    gap_metrics = sampler_gap(old, sampled)
    log_ratio = _log_ratio(settings, log_probs, old, sampled)
    ratio = log_ratio.exp()
    loss_weight = weight
    if "log_ratio" in totals:
        # The episode's ratio, with the gradient of this token alone. With the episode's mean weight on every token,
        # their sum has the value and the gradient of the sequence-level loss, in whichever packs they are.
        ratio = (totals["log_ratio"] / lengths + (log_probs - log_probs.detach())).exp()
        loss_weight = totals["weight"] / lengths if "weight" in totals else weight

    log_product = totals.get("log_product")
    loss, clipped_low, clipped_high = _surrogate(settings, log_probs, ratio, advantage, loss_weight, log_product)
    if settings.off_policy_mask_threshold is not None:
        loss = loss.where((advantage >= 0) | (totals["drift"] / lengths <= settings.off_policy_mask_threshold), 0)
    share = 1 / lengths if settings.loss_type in ("grpo", "sapo") else 1
    terms: dict[str, Tensor | Measure] = {"policy": (loss * share).sum()}
    if reference is not None:
        kl = (reference - log_probs).expm1() - (reference - log_probs)
        if settings.use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        terms["kl_penalty"] = settings.beta * (kl * share).sum()
        terms["kl"] = Measure(kl)
    if settings.loss_type in CLIPPED or settings.loss_type == "cispo":
        terms["clip_ratio/low_mean"] = Measure(clipped_low)
        terms["clip_ratio/high_mean"] = Measure(clipped_high)
        terms["clip_ratio/region_mean"] = Measure(clipped_low | clipped_high)
    return terms | {
        **gap_metrics,
        "sampling/importance_sampling_ratio/min": Measure(weight, "min", known),
        "sampling/importance_sampling_ratio/mean": Measure(weight, "mean", known),
        "sampling/importance_sampling_ratio/max": Measure(weight, "max", known),
        "sampling/frac_modified_importance_sampling_ratio": Measure(out_of_range, "mean", known),
    }


def _addends(settings: GrpoSettings, log_probs: Tensor, old: Tensor, sampled: Tensor) -> dict[str, Tensor]:
    """Return each token's addend, [targets], to those sums over its episode that the settings need."""
    addends = {}
    corrects = settings.correction != "none" and settings.old == "trainer"
    if corrects and settings.correction.startswith("sequence"):
        addends["gap"] = _gap(old, sampled)
    if settings.loss_type == "vespo":
        weight, _ = _importance_weight(settings, _gap(old, sampled))
        logs = _log_ratio(settings, log_probs, old, sampled).clamp(-20, 20) + weight.log().clamp(LOG_FLOOR, 20)
        addends["log_product"] = logs.where(weight > 0, 0)
    elif settings.importance_sampling_level == "sequence" or settings.loss_type == "luspo":
        addends["log_ratio"] = _log_ratio(settings, log_probs, old, sampled)
        # cispo's ratio has no gradient, so there each token keeps its own weight.
        if corrects and settings.correction.startswith("token") and settings.loss_type != "cispo":
            addends["weight"], _ = _importance_weight(settings, _gap(old, sampled))
    if settings.off_policy_mask_threshold is not None:
        addends["drift"] = -_gap(log_probs, sampled)
    return addends


def _gap(log_probs: Tensor, sampled: Tensor) -> Tensor:
    """Return how far log-probabilities are above the sampler's, or 0 where it gave none."""
    return (log_probs - sampled).where(~sampled.isnan(), 0)  # not a multiplication, since NaN * 0 is NaN


def _log_ratio(settings: GrpoSettings, log_probs: Tensor, old: Tensor, sampled: Tensor) -> Tensor:
    if settings.old == "sampler":
        old = sampled.where(~sampled.isnan(), log_probs.detach())
    return log_probs - old


def _importance_weight(settings: GrpoSettings, gap: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's correction for the sampler's distribution, and whether it was out of range."""
    if settings.correction == "none" or settings.old == "sampler":
        return torch.ones_like(gap), torch.zeros_like(gap)
    raw = gap.exp()
    clamped = raw.clamp(settings.correction_low, settings.correction_high)
    weight = clamped.where(clamped == raw, 0) if settings.correction.endswith("mask") else clamped
    return weight, clamped != raw


def _surrogate(
    settings: GrpoSettings,
    log_probs: Tensor,
    ratio: Tensor,
    advantage: Tensor,
    weight: Tensor,
    log_product: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's weighted loss, and whether it is clipped from below and from above.

        cispo:   -stop_gradient(min(r, epsilon_high)) * A * lp
        sapo:    -A * (4 / tau) * sigmoid(tau * (r - 1))
        vespo:   -stop_gradient(W^k * exp(lambda * (1 - W))) * A * lp
        others:  -min(r * A, clamp(r, 1 - epsilon, 1 + epsilon_high) * A)

    r is the ratio, A the advantage and lp the log-probability. W is the product of an episode's ratios and weights.
    tau, k and lambda are settings that depend on the sign of A.
    """
    never = torch.zeros_like(advantage, dtype=torch.bool)
    if settings.loss_type == "cispo":
        cap = 5.0 if settings.epsilon_high is None else settings.epsilon_high
        loss = -ratio.detach().clamp(max=cap) * advantage * log_probs * weight
        return loss, never, (ratio > cap) & (advantage > 0)
    if settings.loss_type == "sapo":
        tau = torch.where(advantage > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
        loss = -advantage * (4 / tau) * torch.sigmoid(tau * (ratio - 1)) * weight
        return loss, never, never
    if settings.loss_type == "vespo":
        assert log_product is not None
        kept = weight > 0
        log_product = log_product.clamp(LOG_FLOOR, 20)
        power = torch.where(advantage >= 0, settings.vespo_k_pos, settings.vespo_k_neg)
        decay = torch.where(advantage >= 0, settings.vespo_lambda_pos, settings.vespo_lambda_neg)
        loss = -(power * log_product - decay * log_product.expm1()).exp() * advantage * log_probs * kept
        return loss, never, never
    low = 1 - settings.epsilon
    high = 1 + (settings.epsilon if settings.epsilon_high is None else settings.epsilon_high)
    unclipped = ratio if settings.delta is None else ratio.clamp(max=settings.delta)
    loss = -torch.minimum(unclipped * advantage, ratio.clamp(low, high) * advantage)
    return loss * weight, (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
