"""`Trainer` owns one optimizer step. The built-in loop, `verify` and a user's own loop all call it."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch

from treadle.data.sources.source import Position, Step
from treadle.optim.loss_scale import LossScale
from treadle.optim.schedule import learning_rate
from treadle.recipe.load import Overrides, RecipeLike
from treadle.recipe.sections.values import ExportDtype
from treadle.runs.checkpoint.format import FORMAT, TrainState
from treadle.runs.folder import Metrics
from treadle.runtime.errors import InputError, OutOfMemory, TreadleError
from treadle.runtime.signals import deferring_signals
from treadle.training.backward import Backward, PackedStep, compute_gradient
from treadle.training.evaluation.held_out_loss import held_out_loss
from treadle.training.out_of_memory import explaining_memory
from treadle.training.own_loop.given_prompts import Prompts
from treadle.training.own_loop.given_rows import Rows
from treadle.training.own_loop.prompt_sampler import Answer, PromptSampler
from treadle.training.own_loop.setup import OwnLoop, open_own_loop
from treadle.training.policy import Policy


class Trainer:
    """Trains a model one step at a time, on rows that the caller gives it.

        with treadle.Trainer({"model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}}) as trainer:
            for rows in batches:
                trainer.forward_backward(rows)
                trainer.optim_step()
            trainer.export("tuned")

    Under torchrun every rank makes the same calls with the same arguments, and gets the same results.

    `of`, `policy`, `pack`, `pending` and `train_state` are for the built-in loop, and are not public.
    """

    def __init__(self, recipe: RecipeLike, overrides: Overrides = (), *, overwrite: bool = False) -> None:
        """Build the recipe's model, and resume it if `output.dir` has a checkpoint. The recipe needs no `data`.

        With `overwrite` it starts from the recipe's model, and its first `save` replaces the earlier run.
        """
        with explaining_memory(), ExitStack() as stack:
            own_loop = open_own_loop(recipe, overrides, overwrite, stack)
            self._attach(own_loop.policy, own_loop.resumed)
            self._own_loop: OwnLoop | None = own_loop
            self._resources = stack.pop_all()

    @classmethod
    def of(cls, policy: Policy, resumed: TrainState | None = None) -> Self:
        """Return the trainer of a policy that has its weights. The caller keeps the process group and the folder."""
        trainer = cls.__new__(cls)
        trainer._attach(policy, resumed)
        return trainer

    def _attach(self, policy: Policy, resumed: TrainState | None) -> None:
        self._policy: Policy | None = policy
        self._own_loop = None
        self._sampler: PromptSampler | None = None  # made by the first `sample`
        self._resources = ExitStack()
        self.rank = policy.mesh.rank
        self.step = resumed.step if resumed else 0  # optimizer steps so far
        self.pending: Backward | None = None  # between `forward_backward` and `optim_step`
        self._torn = False  # an update failed after it had changed some of the weights
        self._stranded = False  # memory ran out where the passes cannot be run again, as among several ranks
        self._first_format = resumed.first_format if resumed else FORMAT
        self._loss_scale: LossScale | None = None
        if policy.model.network.dtype == torch.float16:
            self._loss_scale = (resumed and resumed.loss_scale) or LossScale()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._stranded and error is None:  # so that nothing below waits for the other ranks
            kind = OutOfMemory
            error = OutOfMemory()
        try:
            if self._own_loop and error is None:
                self._own_loop.check_same_call("close")
        finally:
            self._policy = None
            self._own_loop = None
            self._sampler = None
            self.pending = None
            self._resources.__exit__(kind, error, traceback)
            gc.collect()  # a model's hooks are cycles

    def close(self) -> None:
        """Free the model, and leave the process group. The end of a `with` block does the same."""
        self.__exit__(None, None, None)

    @property
    def policy(self) -> Policy:
        assert self._policy
        return self._policy

    def pack(self, step: Step) -> PackedStep:
        """Cut a step into micro-batches. Another thread may do so while the step before is trained."""
        return PackedStep(self.policy, step)

    def forward_backward(self, rows: Rows | PackedStep) -> Metrics:
        """Compute the loss of one step's rows and its gradient, and return the metrics, among them `loss`.

        The rows may be in any supported format. They are cut into micro-batches, and shared among the ranks, here.
        If memory runs out, one process does the step again with smaller micro-batches or more recomputation.
        """
        self._check_usable()
        if self.pending:
            raise InputError(
                "forward_backward was called twice without optim_step. Give it all of a step's rows at once: it cuts "
                "them into micro-batches itself. For a loss without a gradient, call evaluate."
            )
        if isinstance(rows, PackedStep):
            batch = rows
        else:
            batch = self.pack(self._begin_call("forward_backward").rows.step(rows, self.step + 1))
        with self._running_packs():
            self.pending = compute_gradient(self.policy, batch, self.step + 1, self._loss_scale)
        return dict(self.pending.metrics)

    def optim_step(self, lr: float | None = None) -> Metrics:
        """Clip the gradient, update the weights, and return the metrics, among them `grad_norm` before clipping.

        `lr` replaces the recipe's schedule for this step. If the loss or the gradient is not finite, the weights stay
        as they are, and the metrics have `skipped`.
        """
        self._check_usable()
        own_loop = self._begin_call("optim_step") if self._own_loop else None
        policy = self.policy
        backward = self.pending
        if backward is None:
            raise InputError("optim_step has no gradient to apply; call forward_backward first")
        lr = self._scheduled_lr() if lr is None else _checked_lr(lr)
        if policy.objective.needs.every_gradient:
            policy.model.require_gradients()
        if not own_loop:
            return self._update(policy, backward, lr)
        with deferring_signals(), explaining_memory():  # the built-in loop has its own handlers for both
            metrics = self._update(policy, backward, lr)
            own_loop.folder.record(backward.metrics | metrics)
        return metrics

    def _update(self, policy: Policy, backward: Backward, lr: float) -> Metrics:
        self._torn = True
        if backward.finite:
            policy.optimizer.step(lr, backward.grad_norm)
        policy.optimizer.clear_gradients()
        self.pending = None
        self.step += 1

        metrics: Metrics = {"step": self.step, "grad_norm": backward.grad_norm, "lr": lr}
        if policy.qk_clip:
            metrics |= policy.qk_clip.apply(policy.optimizer, backward.finite)
        if backward.finite:
            policy.balance.observe(backward.balance_counts, backward.step.samples)
            policy.balance.move_bias(backward.expert_counts)
            self._loss_scale = backward.loss_scale and backward.loss_scale.after_step()
        else:
            metrics["skipped"] = True
        self._torn = False
        return metrics

    def evaluate(self, rows: Rows) -> Metrics:
        """Return the objective's metrics on the rows, among them `loss`, without a gradient or dropout."""
        step = self._begin_call("evaluate").rows.step(rows, number=None)
        with self._running_packs():
            metrics = held_out_loss(self.policy, {"": step.samples})
        return {name.removeprefix("eval/"): value for name, value in metrics.items()} | dict(step.metrics)

    def sample(
        self,
        prompts: Prompts,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Answer]:
        """Return one answer to each prompt, from the weights as they are now. A temperature of 0 is greedy.

        A prompt is a string (the user's turn), a list of messages, or a row in any supported format of prompts.
        Without `seed`, each call and each repeat of a prompt gets a new draw. The draws follow from `train.seed`, the
        step and the prompt, so a resumed loop repeats them, on any number of ranks.
        """
        self._begin_call("sample")
        if self._sampler is None:
            self._sampler = PromptSampler(self.policy)
        with explaining_memory():
            return self._sampler.sample(prompts, self.step, max_tokens, temperature, top_k, top_p, seed)

    def save(self) -> Path:
        """Write a checkpoint to `output.dir`, from which a new `Trainer` resumes, and return its folder."""
        own_loop = self._begin_call("save")
        checkpoint = own_loop.folder.save(self.train_state({}), self.policy.state(), own_loop.rows)
        self.policy.retry.save()
        return checkpoint

    def export(self, dir: str | os.PathLike[str], *, merge: bool = False, dtype: ExportDtype | None = None) -> Path:
        """Write the model into a new or empty folder that stock transformers loads, and return its path.

        With LoRA that is an adapter for PEFT, unless it is merged. `model/` in `output.dir` is the run's result, so an
        export to it saves the step too, and replaces an earlier one.
        """
        own_loop = self._begin_call("export")
        out = Path(dir).expanduser().resolve()
        if out == own_loop.folder.result and not merge and dtype is None:
            self.save()
            own_loop.folder.export_result(self.policy.inputs)
        else:
            own_loop.folder.export(self.train_state({}), self.policy.weights(), own_loop.rows, out, merge, dtype)
        return out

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

    def _begin_call(self, name: str) -> OwnLoop:
        """Check that a user's call can go ahead on all ranks, and return the parts that only their own loop has."""
        self._check_usable()
        assert self._own_loop
        self._own_loop.check_same_call(name)
        return self._own_loop

    def _check_usable(self) -> None:
        if self._policy is None:
            raise InputError("This Trainer is closed. Call it inside its `with` block, or make a new one.")
        if self._torn:
            raise TreadleError("An update failed part of the way through. Make a new Trainer, to resume the last save.")
        if self._stranded:
            raise TreadleError("This Trainer ran out of memory, and cannot go on. Run your script again.")

    @contextmanager
    def _running_packs(self) -> Iterator[None]:
        """Note a lack of memory after which no further pass may run, since it would hang or give wrong numbers."""
        try:
            yield
        except OutOfMemory:
            self._stranded = not self.policy.model.can_run_again
            raise

    def _scheduled_lr(self) -> float:
        settings = self.policy.recipe.optimizer
        total = self.policy.inputs.total
        if settings.schedule != "constant" and self.step >= total:
            raise InputError(
                f"train.steps: the {settings.schedule} schedule ended with step {total}. "
                "To go on, give optim_step an lr. A longer schedule needs a new run."
            )
        return learning_rate(settings, self.step + 1, total)


def _checked_lr(lr: Any) -> float:
    if isinstance(lr, bool) or not isinstance(lr, SupportsFloat) or not 0 <= float(lr) < math.inf:
        raise InputError(f"lr: should be a number that is not below 0, not {lr!r:.60}")
    return float(lr)
