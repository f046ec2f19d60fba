"""Preferences: DPO, IPO, SimPO and ORPO on pairs, and KTO on answers labelled good or bad."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import GOOD, Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure
from treadle.objectives.objective import Needs, Objective, Scorer
from treadle.recipe.objectives.preference import DpoSettings, KtoSettings, OrpoSettings, SimpoSettings

PairSettings = DpoSettings | SimpoSettings | OrpoSettings


class _Anchored(Objective):
    """It knows the reference's summed log-probability of each answer: the step's, or with the cache the whole run's."""

    def __init__(self, settings: PairSettings | KtoSettings) -> None:
        anchored = isinstance(settings, DpoSettings | KtoSettings)
        cached = isinstance(settings, DpoSettings | KtoSettings) and settings.cache_reference
        self.needs = Needs(reference=anchored, cached=cached, dropout=False, balance=False)
        self._name = f"{settings.name} (beta {settings.beta:g})"
        self._known = dict[bytes, float]()

    def __str__(self) -> str:
        return self._name

    def cache(self, steps: Iterable[Sequence[Sample]], scorer: Scorer) -> None:
        for samples in steps:
            self._learn([*samples, *self._beside(samples)], scorer)

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        if self.needs.reference and not self.needs.cached:
            self._known.clear()
            self.cache([samples], scorer)

    def _beside(self, samples: Sequence[Sample]) -> list[Sample]:
        """Other samples that a step has scored."""
        return []

    def _learn(self, samples: Sequence[Sample], scorer: Scorer) -> None:
        rows = [samples[start : start + scorer.together] for start in range(0, len(samples), scorer.together)]
        if new := [sample for row in rows if any(_key(one) not in self._known for one in row) for sample in row]:
            self._known.update(zip(map(_key, new), scorer.log_probs(new, reference=True), strict=True))

    def _anchors(self, samples: Sequence[Sample]) -> Tensor:
        return torch.tensor([self._known[_key(sample)] for sample in samples])


def _key(sample: Sample) -> bytes:
    return hashlib.blake2b(sample.seen + sample.targets.tobytes(), digest_size=16).digest()


class Pairs(_Anchored):
    """A pack holds whole pairs, each as the chosen answer and then the rejected one."""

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
        ratios = sums - self._anchors(pack.samples).to(sums).view(-1, 2) if self.needs.reference else None
        chosen, rejected = (self.settings.beta * (sums / lengths if ratios is None else ratios)).unbind(1)
        terms: dict[str, Tensor | Measure] = {
            "preference": pair_losses(self.settings, sums, lengths, ratios).sum(),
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


def pair_losses(settings: PairSettings, sums: Tensor, lengths: Tensor, ratios: Tensor | None) -> Tensor:
    """Each is [pairs, 2]. `ratios` are the sums less the reference's."""

    def margin(values: Tensor) -> Tensor:
        return values[:, 0] - values[:, 1]

    means = sums / lengths
    if isinstance(settings, SimpoSettings):
        return -F.logsigmoid(settings.beta * margin(means) - settings.gamma)
    if isinstance(settings, OrpoSettings):
        capped = means.clamp(max=-1e-7)
        return -means[:, 0] - settings.beta * F.logsigmoid(margin(capped - (-capped.expm1()).log()))
    assert ratios is not None
    if settings.name == "ipo":
        return (margin(ratios / lengths) - 1 / (2 * settings.beta)).square()
    lead = settings.beta * margin(ratios)
    doubt = settings.label_smoothing
    return -(1 - doubt) * F.logsigmoid(lead) - doubt * F.logsigmoid(-lead)


class Kto(_Anchored):
    def __init__(self, settings: KtoSettings, max_length: int) -> None:
        super().__init__(settings)
        self.settings = settings
        self.max_length = max_length
        self.baseline = 0.0

    def divisors(self, samples: Sequence[Sample]) -> dict[str, float]:
        return {"kto": len(samples)}

    def _beside(self, samples: Sequence[Sample]) -> list[Sample]:
        """Each prompt with the answer before its own."""
        mismatched = []
        for index, sample in enumerate(samples if len(samples) > 1 else ()):
            other = samples[index - 1]
            start, theirs = (int(np.argmax(one.weights > 0)) + 1 for one in (sample, other))
            tokens = np.concatenate([sample.tokens[:start], other.tokens[theirs:]])
            weights = np.concatenate([np.zeros(start), other.weights[theirs - 1 : -1]])
            crossed = Sample.from_labels(tokens[: self.max_length], weights[: self.max_length])
            mismatched.append(
                replace(crossed, values=sample.values, media=tuple(m for m in sample.media if m.end <= start))
            )
        return mismatched

    def prepare(self, samples: Sequence[Sample], packs: Sequence[Pack], scorer: Scorer) -> None:
        """The baseline estimates the KL divergence from the reference, over the whole step."""
        super().prepare(samples, packs, scorer)
        self.baseline = 0.0
        if others := self._beside(samples):
            ratios = torch.tensor(scorer.log_probs(others, reference=False)) - self._anchors(others)
            self.baseline = max(0.0, ratios.mean().item())

    def terms(self, pack: Pack, head: Head) -> dict[str, Tensor | Measure]:
        sums = pack.sums(head.scores().log_probs)
        if not pack.samples:
            return {"kto": sums.sum()}
        ratios = sums - self._anchors(pack.samples).to(sums)
        good = pack.values[GOOD] > 0
        return {
            "kto": kto_losses(self.settings, ratios, good, self.baseline).sum(),
            "kl": Measure(torch.full_like(ratios, self.baseline)),
            "rewards/chosen": Measure(self.settings.beta * ratios, where=good),
            "rewards/rejected": Measure(self.settings.beta * ratios, where=~good),
            "logps/chosen": Measure(sums, where=good),
            "logps/rejected": Measure(sums, where=~good),
        }


def kto_losses(settings: KtoSettings, ratios: Tensor, good: Tensor, baseline: float) -> Tensor:
    gain = settings.beta * (ratios - baseline)
    return torch.where(
        good, settings.desirable_weight * (-gain).sigmoid(), settings.undesirable_weight * gain.sigmoid()
    )
