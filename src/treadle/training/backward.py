"""The forward and backward passes of one step, which leave its gradient on the policy's shards."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sources.source import Step
from treadle.objectives.metrics import metrics_of
from treadle.optim.loss_scale import LossScale
from treadle.parallel import devices
from treadle.runs.folder import Metrics
from treadle.training.loss import StepLoss
from treadle.training.policy import Policy


class PackedStep:
    """A step, with this rank's micro-batches of it."""

    def __init__(self, policy: Policy, step: Step) -> None:
        self.step = step
        self._pack(policy)

    def refresh(self, policy: Policy) -> None:
        """Cut the step again if the policy's packs have become smaller since it was cut."""
        if self._packer != policy.packer:
            self._pack(policy)

    def _pack(self, policy: Policy) -> None:
        self._packer = policy.packer  # read first, since another thread may replace it while this one packs
        self.packs: list[Pack] = policy.pack(self.step.samples)


@dataclass(frozen=True)
class Backward:
    """What `forward_backward` leaves for `optim_step`, beside the gradients. All ranks have the same."""

    step: Step
    metrics: Metrics
    grad_norm: float
    loss_scale: LossScale | None  # at which the gradients did not overflow
    expert_counts: Tensor  # [layers, experts]
    balance_counts: Tensor  # the same, as the balance loss counts them

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm + self.metrics["loss"])


def compute_gradient(policy: Policy, batch: PackedStep, number: int, scale: LossScale | None) -> Backward:
    """Run step `number` forward and backward, and again with leaner settings for as long as memory runs out."""

    def attempt() -> Backward:
        batch.refresh(policy)
        try:
            return _run_passes(policy, batch, number, scale)
        except BaseException:
            policy.discard_gradient()  # or the next attempt, or the next step, would add to a part of this one's
            raise

    backward = policy.retry.step(number, attempt)
    backward.metrics.update(policy.retry.metrics(number))
    return backward


def _run_passes(policy: Policy, batch: PackedStep, number: int, scale: LossScale | None) -> Backward:
    step = batch.step
    if policy.balance.needs_counts_first:
        policy.balance.observe(_count_experts(policy, batch.packs, number), step.samples)

    while True:  # once, unless fp16 overflows
        loss = StepLoss(policy, step.samples, train=True, scale=scale.value if scale else 1.0)
        with _seeded(policy, number):
            terms = loss.accumulate(batch.packs)
        # One all-reduce, which is the step's one wait for the device.
        addends = torch.stack([policy.model.squared_norm(), *terms.values()])
        squared_norm, *term_values = policy.mesh.sum(addends).tolist()
        if not (scale and scale.too_high(sum(term_values), squared_norm)):
            break
        scale = scale.halved()
        policy.optimizer.clear_gradients()

    expert_counts = policy.model.expert_counts()
    metrics = _metrics(policy, step, dict(zip(terms, term_values, strict=True)), scale)
    metrics |= metrics_of(policy.mesh.gather(loss.metrics.totals()))
    metrics |= policy.balance.metrics(expert_counts)
    metrics |= policy.model.replay_metrics()
    balance_counts = policy.model.balance_counts(expert_counts)
    return Backward(step, metrics, math.sqrt(squared_norm), scale, expert_counts, balance_counts)


@contextmanager
def _seeded(policy: Policy, number: int) -> Iterator[None]:
    """Seed dropout from the step's number, so that there is no random state to save, and restore the caller's."""
    mesh = policy.mesh
    group = mesh.rank // mesh.tensor.size  # tensor-parallel ranks must drop the same activations
    seed = zlib.crc32(f"{policy.recipe.train.seed} {number} {group}".encode())
    with devices.forked_rng(mesh.device):
        torch.manual_seed(seed)
        yield


def _count_experts(policy: Policy, packs: list[Pack], number: int) -> Tensor:
    """Return how often the step picks each expert, from a forward pass with the step's own dropout."""
    model = policy.model
    model.network.train(policy.objective.needs.dropout)
    with _seeded(policy, number):
        model.run(packs, lambda pack, head: pack.weights.new_zeros(()), backward=False)
    return model.balance_counts()


def _metrics(policy: Policy, step: Step, terms: dict[str, float], scale: LossScale | None) -> Metrics:
    """Return the loss with its terms, and the counts of the step's samples."""
    metrics: Metrics = {"loss": sum(terms.values()), "tokens": step.tokens, "trained_tokens": step.trained_tokens}
    if scale:
        metrics["loss_scale"] = scale.value
    if len(terms) > 1:
        metrics |= {f"loss/{name}": value for name, value in terms.items()}
    metrics |= step.metrics
    metrics |= step.counts(policy.source_names)
    if step.rewarded:
        metrics["pipeline/skipped"] = sum(map(policy.skips, step.samples))
    return metrics
