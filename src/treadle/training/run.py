"""A run in progress, and what it writes as it goes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from treadle.data.sources.source import Position, Source
from treadle.optim.loss_scale import LossScale
from treadle.parallel.launch.launcher import saving
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.reporting.log import Log
from treadle.reporting.utilisation import FlopCounter, traced
from treadle.runs.best import Best
from treadle.runs.checkpoint import CheckpointSaver, TrainState
from treadle.runs.export.writer import export_step
from treadle.runs.folder import Metrics, RunFolder, finite
from treadle.runs.held_out import feature_predictions, keep_evaluation
from treadle.runs.retention import Retention
from treadle.runtime.errors import RankError
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.stopping import Stop
from treadle.training.trainer import Trainer

PEER_WAIT = 2.0  # seconds at least that a rank waits for the others' parts of an emergency checkpoint


@dataclass
class FinishedStep:
    """A step whose update is done."""

    row: Metrics
    completions: Sequence[Mapping[str, Any]]
    position: Position | None  # None where the source cannot be resumed
    saved: bool = False
    logged: bool = False

    @property
    def number(self) -> int:
        return int(self.row["step"])


@dataclass
class Run:
    """What the loop works with."""

    recipe: Recipe
    inputs: RunInputs
    mesh: Mesh
    trainer: Trainer
    source: Source
    evaluation: Evaluator
    best: Best
    folder: RunFolder
    display: Display
    log: Log | None  # on rank 0
    saver: CheckpointSaver
    retention: Retention
    stop: Stop
    flop_counter: FlopCounter
    done: int  # steps, when this process began
    position: Position | None
    scale: LossScale | None  # in fp16
    first_format: int
    last: FinishedStep | None  # the step whose weights the model has; None during an update

    def profiling(self, step: int) -> AbstractContextManager[None]:
        if step not in self.recipe.output.profile:
            return nullcontext()
        return traced(self.folder, f"profiles/step-{step}-rank-{self.mesh.rank}.json.gz", self.display.warn)

    def evaluate(self, step: FinishedStep) -> None:
        """Add the held-out metrics to the step's."""
        step.row |= self.evaluation(step.number)

    def record(self, step: FinishedStep, evaluated: bool) -> bool:
        """Log the step, with the answers of its evaluation. Returns whether `eval.best` needs it saved."""
        needed = self.best.see(step.row, eligible=step.position is not None)
        if self.log:
            if evaluated and self.evaluation.answers:
                self._keep_answers(step)
            self.log.step(step.row, step.completions)
        step.logged = True
        return needed

    def _keep_answers(self, step: FinishedStep) -> None:
        held = self.best.sets.at(step.number)
        assert held
        metrics = {name: value for name, value in step.row.items() if name.startswith("eval/")}
        try:
            keep_evaluation(self.folder, step.number, held, metrics, self.evaluation.answers)
            if self.best.step in (None, step.number):
                feature_predictions(self.folder, step.number, held)
        except OSError as error:
            raise RankError(f"The answers of step {step.number} could not be written: {error}.") from None

    def save(self, step: FinishedStep, interim: bool = False) -> None:
        """Begin to save the step, unless it is saved already or cannot be resumed from. All ranks call it."""
        if step.saved or step.position is None:
            return
        self.finish_saving()
        self._start_saving(step, interim)

    def _start_saving(self, step: FinishedStep, interim: bool) -> None:
        assert step.position is not None
        step.saved = True
        self.stop.saved_now()
        if interim:
            self.retention.interim.add(step.number)
        state = TrainState(
            step=step.number,
            updates=self.trainer.optimizer.updates,
            position=step.position,
            expert_shares=self.trainer.balance.shares.tolist(),
            inputs=self.inputs.record,
            roles=self.trainer.optimizer.roles,
            loss_scale=self.scale,
            first_format=self.first_format,
            interim=interim,
            unlogged=None if step.logged else finite({"metrics": step.row, "completions": list(step.completions)}),
        )
        if self.log:
            self.folder.flush_logs()
        self.saver.start(state, self.trainer.state())

    def finish_saving(self) -> None:
        """Wait for the checkpoint being written, if any, delete old ones, and export it if asked. All ranks call it."""
        saved = self.saver.finish()
        if saved is None:
            return
        self.prune()
        if self.recipe.output.export_every_save and saved not in self.retention.interim:
            note = self.mesh.on_rank0(lambda: export_step(self.recipe, self.inputs.model, self.folder, saved))
            self.display.tell(note or "")

    def prune(self, finished: bool = False) -> None:
        self.mesh.on_rank0(lambda: self.retention.prune(self.best.step, finished))

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save the last finished step before an error ends the run."""
        try:
            yield
        except Exception:
            with saving(), suppress(Exception):  # the first error is the one to tell
                self._save_alone()
            raise

    def _save_alone(self) -> None:
        """Save with no collective, since the other ranks may be waiting in one. Each does this as it fails in turn."""
        self.saver.finish_alone()
        step = self.last
        if step is None or step.position is None:
            return
        if not step.saved:
            try:
                self._start_saving(step, interim=False)
                self.saver.finish_alone()
            except Exception:
                self.saver.discard(step.number)
                raise
        # torchrun ends every rank soon after the first has left.
        deadline = time.monotonic() + (max(PEER_WAIT, self.saver.seconds) if self.mesh.world > 1 else 0)
        while not (whole := self.saver.publish(step.number)) and time.monotonic() < deadline:
            time.sleep(0.1)
        if whole:
            self.display.say(f"Step {step.number} is saved; the run can go on from there.")

    def close_log(self) -> None:
        """The other ranks wait for the log, since a launcher ends them all soon after the first has left."""
        self.mesh.on_rank0(self.log.close if self.log else lambda: None)
