"""The bookkeeping of a run in progress, which `loop.py` calls around each step. All ranks make the same calls."""

import itertools
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from treadle.data.sources.source import Position, Source
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.reporting.log import Log
from treadle.reporting.utilisation import FlopCounter, traced
from treadle.runs.best import Best, result_of
from treadle.runs.folder import Metrics, RunFolder, leading_first
from treadle.runs.held_out import feature_predictions, keep_evaluation
from treadle.runtime.errors import RankError, TreadleError
from treadle.runtime.signals import on_signals
from treadle.runtime.threads import Prefetcher
from treadle.training.backward import PackedStep
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.run.saving import Checkpointer, FinishedStep
from treadle.training.run.stopping import Stop, watchdog
from treadle.training.trainer import Trainer

MOST_SKIPS = 3  # in a row: one bad batch is survived, but a run that has diverged ends


@dataclass
class Run:
    """A trainer with its data source, evaluation, checkpoints and log."""

    recipe: Recipe
    mesh: Mesh
    trainer: Trainer
    source: Source
    position: Position | None  # of the source, when this process began
    unlogged: FinishedStep | None  # the resumed step, if its evaluation and its metrics are still owed
    evaluator: Evaluator
    best: Best
    folder: RunFolder
    checkpointer: Checkpointer
    stop: Stop
    display: Display
    log: Log | None  # on rank 0
    flop_counter: FlopCounter

    _skips: int = 0  # the latest steps that were skipped, in a row
    _save_owed: bool = False  # a save fell due, and no step since could be resumed from
    _step_began: float = 0.0
    _prefetcher: Prefetcher = field(default_factory=Prefetcher)

    @contextmanager
    def guarded(self) -> Iterator[Callable[[], None]]:
        """Take signals, show progress and save on an error. Yields the heartbeat of `recovery.step_timeout`."""
        with (
            on_signals(self.stop.take),
            self.display.live(self.trainer.step, self.source.total),
            watchdog(self.recipe.recovery.step_timeout) as heartbeat,
            self._prefetcher,  # its wait comes after the last save
            self.checkpointer.saving_on_error(),
        ):
            yield heartbeat

    def batches(self) -> Iterator[PackedStep]:
        """Return the remaining steps, each packed while the one before is trained if the source allows that."""
        remaining = self.source.total - self.trainer.step
        batches = map(self.trainer.pack, itertools.islice(self.source.steps(self.position), remaining))
        self._step_began = time.perf_counter()
        return self._prefetcher(batches) if self.source.independent else batches

    def profiling(self) -> AbstractContextManager[None]:
        """Trace the coming step, if `output.profile` names it."""
        number = self.trainer.step + 1
        if number not in self.recipe.output.profile:
            return nullcontext()
        return traced(self.folder, f"profiles/step-{number}-rank-{self.mesh.rank}.json.gz", self.display.warn)

    def before_update(self) -> None:
        """Get ready for the weights to change."""
        backward = self.trainer.pending
        assert backward
        if backward.finite:
            self.checkpointer.retention.finite_step = self.trainer.step + 1
        if self.checkpointer.saver.reads_live_tensors:
            self.checkpointer.finish()
        self.checkpointer.current = None
        if self.log:
            self.log.count_experts(backward.expert_counts)

    def after_update(self, batch: PackedStep, metrics: Metrics) -> FinishedStep:
        """Agree with the other ranks on stopping and saving, and add the step's time and memory to its metrics."""
        is_last = self.trainer.step == self.source.total
        status = _RankStatus(
            peak_memory_mb=devices.peak_memory_mb(self.mesh.device),
            flops=self.flop_counter.share(batch.packs),
            saving=self.checkpointer.saver.busy,
            stop_flags=self.stop.flags(is_last),
        )
        ranks = self.mesh.gather(status)
        self.stop.agree([rank.stop_flags for rank in ranks])

        now = time.perf_counter()
        metrics["seconds"] = now - self._step_began
        metrics["peak_memory_mb"] = round(max(rank.peak_memory_mb for rank in ranks), 1)
        metrics["flops"] = round(sum(rank.flops for rank in ranks))
        metrics |= self.flop_counter.utilisation(metrics["flops"], metrics["seconds"])
        self._step_began = now

        step = FinishedStep(leading_first(metrics), batch.step.completions, batch.step.position)
        self.checkpointer.current = step
        if not any(rank.saving for rank in ranks):
            self.checkpointer.finish()
        return step

    def evaluation_is_due(self, step: FinishedStep) -> bool:
        return self.recipe.data.evaluates and self._is_due(step, self.recipe.train.eval_every)

    def evaluate(self, step: FinishedStep) -> None:
        """Add the held-out metrics to the step's. A save that is due comes first: this may run out of memory."""
        if self._save_is_due(step):
            self._save(step)
            self.checkpointer.finish()
        step.metrics |= self.evaluator(step.number)
        step.evaluated = True

    def record(self, step: FinishedStep) -> None:
        """Log the step with the answers of its evaluation, and show it to `eval.best` and to the callbacks."""
        self._skips = self._skips + 1 if step.metrics.get("skipped") else 0
        resumable = step.position is not None
        if self.best.see(step.metrics, eligible=resumable):
            self._save_owed = True
        if self.log:
            if step.evaluated and self.evaluator.answers:
                self._keep_answers(step)
            self.log.step(step.metrics, step.completions)
        step.logged = True
        self.stop.after_step(step.metrics, resumable)

    def save_if_due(self, step: FinishedStep) -> None:
        """Begin a checkpoint if the schedule, `eval.best`, a stop, the clock or an earlier failure asks for one."""
        if self._diverged:
            if self.trainer.policy.optimizer.updates:
                self._save(step)
        elif self._save_is_due(step):
            self._save(step)
            self._save_owed = not step.saved
        elif self.stop.overdue or self._next_step_ran_out_of_memory(step):
            self._save(step, interim=True)

    def ends_after(self, step: FinishedStep) -> bool:
        """Return whether the run ends before its last step: it has diverged, been stopped or run out of patience."""
        return self._diverged or (self.stop.wanted and step.saved) or self.best.ended

    def finish_saving(self) -> None:
        """Wait for the last checkpoint, and delete those that are no longer needed."""
        self.checkpointer.finish()
        self.checkpointer.prune(finished=not self._skips and not self.stop.wanted)

    def conclude(self, step: FinishedStep) -> None:
        """Close the log, and raise if the run is to have no result."""
        # The other ranks wait for the log, since a launcher ends them all soon after the first has left.
        self.mesh.on_rank0(self.log.close if self.log else lambda: None)
        if self._diverged:
            raise not_finite(self.folder, self._skips)
        if self.stop.wanted:
            self.stop.end(step.number)
        if self.best.exhausted:
            self.display.say(f"Stopping early: {self.recipe.eval.best} has not improved since step {self.best.step}.")

    @property
    def _diverged(self) -> bool:
        return self._skips == min(MOST_SKIPS, self.source.total)

    def _is_due(self, step: FinishedStep, every: int | None) -> bool:
        return step.number == self.source.total or (every is not None and step.number % every == 0)

    def _save_is_due(self, step: FinishedStep) -> bool:
        return self._save_owed or self._is_due(step, self.recipe.output.save_every) or self.stop.wanted

    def _next_step_ran_out_of_memory(self, step: FinishedStep) -> bool:
        """Return whether it did so in an earlier start. It may again, and over NCCL no step can be saved after that."""
        return self.trainer.policy.retry.failures_of(step.number + 1) > 0

    def _save(self, step: FinishedStep, interim: bool = False) -> None:
        if self.checkpointer.save(step, interim):
            self.stop.saved_now()

    def _keep_answers(self, step: FinishedStep) -> None:
        held_out_set = self.best.sets.at(step.number)
        assert held_out_set
        metrics = {name: value for name, value in step.metrics.items() if name.startswith("eval/")}
        try:
            keep_evaluation(self.folder, step.number, held_out_set, metrics, self.evaluator.answers)
            if self.best.step in (None, step.number):
                feature_predictions(self.folder, step.number, held_out_set)
        except OSError as error:
            raise RankError(f"The answers of step {step.number} could not be written: {error}.") from None


@dataclass(frozen=True)
class _RankStatus:
    """What each rank tells the others after a step. It travels between the hosts, so no device is waited for."""

    peak_memory_mb: float
    flops: float
    saving: bool  # its part of a checkpoint is still being written
    stop_flags: list[bool]


def not_finite(folder: RunFolder, skips: int) -> TreadleError:
    """Return the failure of a run whose last steps were skipped."""
    steps = f"the last {skips} steps, so they were" if skips > 1 else "the last step, so it was"
    message = f"The loss or gradient was not finite in {steps} skipped."
    if result := result_of(folder):
        message += f" `treadle export {shlex.quote(str(folder.path))} --out DIR` writes {result}."
    return TreadleError(
        f"{message} To train again, try train.precision: fp32 or a lower optimizer.lr, with --overwrite or in a new "
        "output.dir."
    )
