"""`Trainer` owns one optimizer step. The built-in loop, `verify` and a user's own loop all call it."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from treadle.data.packing.pack import Pack
from treadle.data.sources.source import Position, Step
from treadle.objectives.metrics import metrics_of
from treadle.optim.loss_scale import LossScale
from treadle.optim.schedule import learning_rate
from treadle.parallel import devices
from treadle.runs.checkpoint import FORMAT, TrainState
from treadle.runs.folder import Metrics
from treadle.training.loss import StepLoss
from treadle.training.policy import Policy


@dataclass(frozen=True)
class PackedStep:
    """A step, with this rank's micro-batches of it."""

    step: Step
    packs: list[Pack]


@dataclass(frozen=True)
class Backward:
    """What `forward_backward` leaves for `optim_step`, beside the gradients. All ranks have the same."""

    step: Step
    terms: dict[str, float]  # of the loss
    grad_norm: float
    loss_scale: LossScale | None  # at which the gradients did not overflow
    expert_counts: Tensor  # [layers, experts]

    @property
    def loss(self) -> float:
        return sum(self.terms.values())

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm + self.loss)


class Trainer:
    @classmethod
    def of(cls, policy: Policy, resumed: TrainState | None = None) -> Self:
        """Return the trainer of a policy that has its weights. The caller keeps the process group and the folder."""
        trainer = cls.__new__(cls)
        trainer._attach(policy, resumed)
        return trainer

    def _attach(self, policy: Policy, resumed: TrainState | None) -> None:
        self.policy = policy
        self.step = resumed.step if resumed else 0  # optimizer steps so far
        self.pending: Backward | None = None  # between `forward_backward` and `optim_step`
        self._first_format = resumed.first_format if resumed else FORMAT
        self._loss_scale: LossScale | None = None
        if policy.model.network.dtype == torch.float16:
            self._loss_scale = (resumed and resumed.loss_scale) or LossScale()

    def pack(self, step: Step) -> PackedStep:
        """Cut a step into micro-batches. Another thread may do so while the step before is trained."""
        return PackedStep(step, self.policy.pack(step.samples))

    def forward_backward(self, batch: PackedStep) -> Metrics:
        """Compute the loss of one step's rows and its gradient, and return the metrics, among them `loss`."""
        policy = self.policy
        step = batch.step
        if policy.balance.needs_counts_first:
            policy.balance.observe(self._count_experts(batch.packs), step.samples)

        scale = self._loss_scale
        while True:  # once, unless fp16 overflows
            loss = StepLoss(policy, step.samples, train=True, scale=scale.value if scale else 1.0)
            with self._seeded():
                terms = loss.accumulate(batch.packs)
            # One all-reduce, which is the step's one wait for the device.
            addends = torch.stack([policy.model.squared_norm(), *terms.values()])
            squared_norm, *term_values = policy.mesh.sum(addends).tolist()
            if not (scale and scale.too_high(sum(term_values), squared_norm)):
                break
            scale = scale.halved()
            policy.optimizer.clear_gradients()

        self.pending = Backward(
            step=step,
            terms=dict(zip(terms, term_values, strict=True)),
            grad_norm=math.sqrt(squared_norm),
            loss_scale=scale,
            expert_counts=policy.model.expert_counts(),
        )
        return self._metrics(self.pending, loss)

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Clip the gradient, update the weights, and return the metrics, among them `grad_norm` before clipping.

        `lr` replaces the recipe's schedule for this step. If the loss or the gradient is not finite, the weights stay
        as they are, and the metrics have `skipped`.
        """
        policy = self.policy
        backward = self.pending
        assert backward
        if lr is None:
            lr = learning_rate(policy.recipe.optimizer, self.step + 1, policy.inputs.total)
        if policy.objective.needs.every_gradient:
            policy.model.require_gradients()

        if backward.finite:
            policy.optimizer.step(lr, backward.grad_norm)
        policy.optimizer.clear_gradients()
        self.pending = None
        self.step += 1

        metrics: Metrics = {"step": self.step, "grad_norm": backward.grad_norm, "lr": lr}
        if policy.qk_clip:
            metrics |= policy.qk_clip.apply(policy.model.shards, backward.finite)
        if not backward.finite:
            return metrics | {"skipped": True}
        policy.balance.observe(backward.expert_counts, backward.step.samples)
        policy.balance.move_bias(backward.expert_counts)
        if backward.loss_scale:
            self._loss_scale = backward.loss_scale.after_step()
        return metrics

    def train_state(self, position: Position) -> TrainState:
        """Return what a checkpoint holds beside the tensors. `position` is the data source's."""
        policy = self.policy
        return TrainState(
            step=self.step,
            updates=policy.optimizer.updates,
            position=position,
            expert_shares=policy.balance.shares.tolist(),
            inputs=policy.inputs.record,
            roles=policy.optimizer.roles,
            loss_scale=self._loss_scale,
            first_format=self._first_format,
        )

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Seed dropout from the step's number, so that there is no random state to save, and restore the caller's."""
        mesh = self.policy.mesh
        group = mesh.rank // mesh.tensor.size  # tensor-parallel ranks must drop the same activations
        seed = zlib.crc32(f"{self.policy.recipe.train.seed} {self.step + 1} {group}".encode())
        with devices.forked_rng(mesh.device):
            torch.manual_seed(seed)
            yield

    def _count_experts(self, packs: list[Pack]) -> Tensor:
        """Return how often the step picks each expert, from a forward pass with the step's own dropout."""
        model = self.policy.model
        model.network.train(self.policy.objective.needs.dropout)
        with self._seeded():
            model.run(packs, lambda pack, head: pack.weights.new_zeros(()), backward=False)
        return model.expert_counts()

    def _metrics(self, backward: Backward, loss: StepLoss) -> Metrics:
        policy = self.policy
        step = backward.step
        metrics: Metrics = {"loss": backward.loss, "tokens": step.tokens, "trained_tokens": step.trained_tokens}
        if backward.loss_scale:
            metrics["loss_scale"] = backward.loss_scale.value
        if len(backward.terms) > 1:
            metrics |= {f"loss/{name}": value for name, value in backward.terms.items()}
        metrics |= step.metrics
        metrics |= step.counts(policy.source_names)
        if "reward" in step.metrics:
            metrics["pipeline/skipped"] = sum(map(policy.skips, step.samples))
        metrics |= metrics_of(policy.mesh.gather(loss.metrics.totals()))
        metrics |= policy.balance.metrics(backward.expert_counts)
        return metrics
