"""Preferences: DPO, IPO, SimPO and ORPO on pairs, and KTO on answers labelled good or bad."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.chat.encoder import Encoder
from treadle.data.packing.pack import Pack
from treadle.data.sample import GOOD, Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective, Scorer
from treadle.recipe.objectives.preference import DpoSettings, KtoSettings, OrpoSettings, SimpoSettings

PairSettings = DpoSettings | SimpoSettings | OrpoSettings


class _PreferenceObjective(Objective):
    """Holds the reference's summed log-probability of each answer: the step's, or with the cache the whole run's."""

    def __init__(self, settings: PairSettings | KtoSettings) -> None:
        self.needs = Needs(
            reference=settings.reference_model is not None,
            cached=settings.caches_reference,
            dropout=False,
            balance=False,
        )
        self._name = f"{settings.name} (beta {settings.beta:g})"
        self._reference_sums = dict[bytes, float]()

    def __str__(self) -> str:
        return self._name

    def cache(self, steps: Iterable[Sequence[Sample]], scorer: Scorer) -> None:
        for samples in steps:
            self._score_with_reference([*samples, *self._extra_samples(samples)], scorer)

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        if self.needs.reference and not self.needs.cached:
            self._reference_sums.clear()
            self.cache([samples], scorer)

    def _extra_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples that a step scores besides its own."""
        return []

    def _score_with_reference(self, samples: Sequence[Sample], scorer: Scorer) -> None:
        """Have the reference score each row that it has not scored yet."""
        unscored: list[Sample] = []
        for start in range(0, len(samples), scorer.samples_in_row):
            row = samples[start : start + scorer.samples_in_row]
            if any(_key(sample) not in self._reference_sums for sample in row):
                unscored += row
        if unscored:
            log_probs = scorer.log_probs(unscored, reference=True)
            self._reference_sums.update(zip(map(_key, unscored), log_probs, strict=True))

    def _reference_sums_of(self, samples: Sequence[Sample]) -> Tensor:
        return torch.tensor([self._reference_sums[_key(sample)] for sample in samples])

    def _log_ratios(self, pack: Pack, sums: Tensor) -> Tensor:
        """Return each sample's log-probability under the policy, which is `sums`, less that under the reference."""
        return sums - self._reference_sums_of(pack.samples).to(sums, non_blocking=True).view_as(sums)


def _key(sample: Sample) -> bytes:
    return hashlib.blake2b(sample.input_bytes + sample.targets.tobytes(), digest_size=16).digest()


class Pairs(_PreferenceObjective):
    """DPO, IPO, SimPO or ORPO. A pack holds whole pairs, each as the chosen answer and then the rejected one."""

    def __init__(self, settings: PairSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.cpo_alpha = settings.cpo_alpha if isinstance(settings, SimpoSettings) else 0

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        divisors: dict[str, float] = {"preference": len(samples) // 2}
        if self.cpo_alpha:
            divisors["cross_entropy"] = sum(float(chosen.weights.sum()) for chosen in samples[::2])
        return divisors

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        sums = pack.sums(head.scores().log_probs).view(-1, 2)
        lengths = pack.sums(pack.weights).view(-1, 2)
        if self.needs.reference:
            log_ratios = self._log_ratios(pack, sums)
            rewards = self.settings.beta * log_ratios
        else:
            log_ratios = None
            rewards = self.settings.beta * (sums / lengths)
        chosen, rejected = rewards.unbind(1)
        terms: dict[str, Tensor | Measure] = {
            "preference": pair_losses(self.settings, sums, lengths, log_ratios).sum(),
            "rewards/chosen": Measure(chosen),
            "rewards/rejected": Measure(rejected),
            "rewards/margins": Measure(chosen - rejected),
            "rewards/accuracies": Measure(chosen > rejected),
            "logps/chosen": Measure(sums[:, 0]),
            "logps/rejected": Measure(sums[:, 1]),
        }
        if self.cpo_alpha:
            terms["cross_entropy"] = -self.cpo_alpha * sums[:, 0].sum()
        return terms


def pair_losses(settings: PairSettings, sums: Tensor, lengths: Tensor, log_ratios: Tensor | None) -> Tensor:
    """Return each pair's loss. Each argument is [pairs, 2], with the chosen answer first.

        dpo:    -(1 - e) * log sigmoid(beta * d(r)) - e * log sigmoid(-beta * d(r))
        ipo:    (d(r / n) - 1 / (2 * beta))^2
        simpo:  -log sigmoid(beta * d(a) - gamma)
        orpo:   -a_chosen - beta * log sigmoid(d(a - log(1 - exp(a))))

    An answer has n tokens. a is their mean log-probability, and r their summed one minus the reference's.
    d(x) is x_chosen - x_rejected, and e is `label_smoothing`.
    """

    def margin(values: Tensor) -> Tensor:
        return values[:, 0] - values[:, 1]

    means = sums / lengths
    if isinstance(settings, SimpoSettings):
        return -F.logsigmoid(settings.beta * margin(means) - settings.gamma)
    if isinstance(settings, OrpoSettings):
        capped = means.clamp(max=-1e-7)
        return -means[:, 0] - settings.beta * F.logsigmoid(margin(capped - (-capped.expm1()).log()))
    assert log_ratios is not None
    if settings.name == "ipo":
        return (margin(log_ratios / lengths) - 1 / (2 * settings.beta)).square()
    logits = settings.beta * margin(log_ratios)
    smoothing = settings.label_smoothing
    return -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)


class Kto(_PreferenceObjective):
    """KTO, on single answers that are labelled good or bad. `kto_losses` has the formula."""

    def __init__(self, settings: KtoSettings) -> None:
        super().__init__(settings)
        self.settings = settings
        self.max_length: int | None = None  # at which a mismatched sample is cut
        self.baseline = 0.0

    def adapt_encoder(self, encoder: Encoder) -> Encoder:
        self.max_length = encoder.max_length
        return encoder

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"kto": len(samples)}

    def _extra_samples(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return each prompt joined to the answer of the sample before it, for the KL baseline."""
        if len(samples) < 2:
            return []
        return [self._mismatched(sample, samples[index - 1]) for index, sample in enumerate(samples)]

    def _mismatched(self, sample: Sample, other: Sample) -> Sample:
        """Return a sample with the prompt of `sample` and the answer of `other`."""
        prompt_end = _answer_start(sample)
        answer_start = _answer_start(other)
        tokens = np.concatenate([sample.tokens[:prompt_end], other.tokens[answer_start:]])
        weights = np.concatenate([np.zeros(prompt_end), other.weights[answer_start - 1 : -1]])
        joined = Sample.from_labels(tokens[: self.max_length], weights[: self.max_length])
        prompt_media = tuple(media for media in sample.media if media.end <= prompt_end)
        return replace(joined, values=sample.values, media=prompt_media)

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        """Estimate the KL baseline over the whole step."""
        super().prepare(samples, packs, scorer)
        self.baseline = 0.0
        if mismatched := self._extra_samples(samples):
            log_ratios = torch.tensor(scorer.log_probs(mismatched, reference=False)) - self._reference_sums_of(
                mismatched
            )
            self.baseline = max(0.0, log_ratios.mean().item())

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        sums = pack.sums(head.scores().log_probs)
        if not pack.samples:
            return {"kto": sums.sum()}
        log_ratios = self._log_ratios(pack, sums)
        good = pack.values[GOOD] > 0
        return {
            "kto": kto_losses(self.settings, log_ratios, good, self.baseline).sum(),
            "kl": Measure(torch.full_like(log_ratios, self.baseline)),
            "rewards/chosen": Measure(self.settings.beta * log_ratios, where=good),
            "rewards/rejected": Measure(self.settings.beta * log_ratios, where=~good),
            "logps/chosen": Measure(sums, where=good),
            "logps/rejected": Measure(sums, where=~good),
        }


def _answer_start(sample: Sample) -> int:
    return int(np.argmax(sample.weights > 0)) + 1


def kto_losses(settings: KtoSettings, log_ratios: Tensor, good: Tensor, baseline: float) -> Tensor:
    """Return each answer's loss.

        good:  desirable_weight * sigmoid(beta * (z - r))
        bad:   undesirable_weight * sigmoid(beta * (r - z))

    r is the answer's summed log-probability minus the reference's. z is KTO's KL baseline:

        z = max(0, mean of r over the step's prompts, each with another prompt's answer)
    """
    gain = settings.beta * (log_ratios - baseline)
    return torch.where(
        good, settings.desirable_weight * (-gain).sigmoid(), settings.undesirable_weight * gain.sigmoid()
    )
