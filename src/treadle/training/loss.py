"""A step's loss, accumulated over this rank's micro-batches.

    loss = sum over terms of (sum over all ranks' packs of the term) / divisor

Each divisor is counted over the whole step beforehand, so no way of cutting the step into packs changes the result.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sample import Sample
from treadle.kernels.head import Head
from treadle.objectives.metrics import Measure, MetricAccumulator
from treadle.runtime.errors import RankError
from treadle.training.policy import Policy


class StepLoss:
    """This rank's addend of each term of the loss, and of the metrics. They stay on the device."""

    def __init__(self, policy: Policy, samples: Sequence[Sample], *, train: bool, scale: float = 1.0) -> None:
        """`scale` is fp16's loss scale. Gradients have it only on their way through the model."""
        self.divisors = policy.objective.divisors(samples)
        if train:
            self.divisors = self.divisors | policy.balance.divisors(samples)
        for name, divisor in self.divisors.items():
            if not divisor >= 0:
                raise RankError(f"The objective's divisor of {name} is {divisor}; it must not be below 0.")
        self.metrics = MetricAccumulator()
        self._policy = policy
        self._samples = samples
        self._train = train
        self._scale = scale
        self._zero = torch.zeros((), device=policy.mesh.device)
        self._addends = {name: [self._zero] for name in self.divisors}

    def accumulate(self, packs: Sequence[Pack]) -> dict[str, Tensor]:
        """Run the packs forward and, in training, backward. Returns each term, and never waits for the device."""
        try:
            return self._accumulate(packs)
        except BaseException:
            self._policy.objective.discard()
            raise

    def _accumulate(self, packs: Sequence[Pack]) -> dict[str, Tensor]:
        policy = self._policy
        network = policy.model.network
        policy.objective.prepare(self._samples, packs, policy.scorer)
        network.train(self._train and policy.objective.needs.dropout)

        gain = 1.0  # the gradient that the head should expect, if it forms its own early in fp16
        if network.dtype == torch.float16:
            gain = self._scale / max([1, *self.divisors.values()])
        summing = policy.optimizer.summing_gradients(len(packs)) if self._train else None
        policy.model.run(packs, self._pack_loss, backward=self._train, gain=gain, summing=summing)
        if self._scale != 1:
            policy.optimizer.scale_gradients(1 / self._scale)
        return {name: torch.stack(addends).sum() for name, addends in self._addends.items()}

    def _pack_loss(self, pack: Pack, head: Head | None) -> Tensor:
        """Return one pack's share of the loss. A pipeline stage before the last has no head."""
        policy = self._policy
        log_probs = None
        if head and self._train and policy.source_names:
            log_probs = torch.full_like(pack.weights, torch.nan)
            head = head.recording(log_probs)
        objective_terms = policy.objective.terms(pack, head) if head else {}
        balance_terms = policy.balance.terms(pack) if self._train else {}

        # Tensor-parallel ranks all find the same numbers, so only the first reports them. Sequence-parallel ranks
        # do too, except for the MoE balance, of which each has its own tokens' part.
        first_of_tensor = policy.mesh.tensor.index == 0
        first_of_sequence = policy.mesh.sequence.index == 0
        loss = self._add_terms(self._zero, objective_terms, reported=first_of_tensor and first_of_sequence)
        loss = self._add_terms(loss, balance_terms, reported=first_of_tensor)
        if log_probs is not None and first_of_tensor:
            self._add_source_losses(pack, log_probs)
        return loss * self._scale

    def _add_terms(self, loss: Tensor, sums: Mapping[str, Tensor | Measure], reported: bool) -> Tensor:
        for name, value in sums.items():
            if isinstance(value, Measure):
                if reported:
                    self.metrics.add(name, value)
                continue
            if name not in self.divisors:
                raise RankError(f"The objective's term {name} has no divisor. A metric must be a treadle.Measure.")
            if value.numel() != 1:
                raise RankError(
                    f"The objective's term {name} has the shape {list(value.shape)}. Return its sum over the pack."
                )
            term = value.reshape(()) / (self.divisors[name] or 1)  # with a divisor of 0 there is nothing to sum
            loss = loss + term
            self._addends[name].append(term.detach() if reported else self._zero)
        return loss

    def _add_source_losses(self, pack: Pack, log_probs: Tensor) -> None:
        """Add each data source's cross-entropy to the metrics. `log_probs` is NaN at other ranks' targets."""
        sample_sources = torch.tensor([sample.source for sample in pack.samples])
        target_sources = sample_sources.to(self._policy.mesh.device, non_blocking=True)[pack.owners]
        for index, name in enumerate(self._policy.source_names):
            counted = (target_sources == index) & ~log_probs.isnan()
            self.metrics.add(f"data/{name}/loss", Measure(-log_probs * pack.weights, where=counted))
