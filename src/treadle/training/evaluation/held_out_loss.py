"""The objective's loss and metrics on held-out samples."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch

from treadle.data.sample import Sample
from treadle.objectives.metrics import metrics_of
from treadle.runs.folder import Metrics
from treadle.training.loss import StepLoss
from treadle.training.policy import Policy


class _LossSums:
    """Joins the losses of several batches into the loss that they would have as one."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._divisors: dict[str, float] = defaultdict(float)

    def add(self, term: str, value: float, divisor: float) -> None:
        self._sums[term] += value * (divisor or 1)
        self._divisors[term] += divisor

    @property
    def loss(self) -> float:
        return sum(total / (self._divisors[term] or 1) for term, total in self._sums.items())


def held_out_loss(policy: Policy, sets: Mapping[str, Iterable[Sample]]) -> Metrics:
    """Measure each set as if it were one step, and all sets together as one too. A large set is scored in batches."""
    mesh = policy.mesh
    overall = _LossSums()
    set_losses: dict[str, float] = {}
    metric_totals = []
    for name, samples in sets.items():
        this_set = _LossSums()
        for batch in policy.packer.parts_of(samples):
            loss, values = policy.retry.scoring("the held-out loss", functools.partial(_score, policy, batch))
            for term, value in values.items():
                this_set.add(term, value, loss.divisors[term])
                overall.add(term, value, loss.divisors[term])
            metric_totals += mesh.gather(loss.metrics.totals())
        if len(sets) > 1:
            set_losses[f"{name}/loss"] = this_set.loss
    metrics = {"loss": overall.loss, **set_losses, **metrics_of(metric_totals)}
    return {f"eval/{name}": value for name, value in metrics.items()}


def _score(policy: Policy, batch: Sequence[Sample]) -> tuple[StepLoss, dict[str, float]]:
    """Return a batch's loss, and the value of each of its terms over all ranks."""
    packs = policy.scorer.packer([sample for sample in batch if not policy.skips(sample)])
    loss = StepLoss(policy, batch, train=False)
    terms = loss.accumulate(packs)
    values = policy.mesh.sum(torch.stack(list(terms.values()))).tolist()
    return loss, dict(zip(terms, values, strict=True))
