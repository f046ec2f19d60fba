"""Saving a run's checkpoints: in the background while the next step runs, and as an error ends the run."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from treadle.data.sources.source import Position
from treadle.parallel.launch.launcher import saving
from treadle.reporting.display import Display
from treadle.runs.best import Best
from treadle.runs.checkpoint.retention import Retention
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.runs.export.writer import export_step
from treadle.runs.folder import Metrics, RunFolder, finite
from treadle.training.run.pushing import SavePusher
from treadle.training.trainer import Trainer

PEER_WAIT = 2.0  # seconds at least that a rank waits for the others' parts of an emergency checkpoint


@dataclass
class FinishedStep:
    """A step whose update is done."""

    metrics: Metrics
    completions: Sequence[Mapping[str, Any]]
    position: Position | None  # None where the source cannot be resumed
    saved: bool = False
    evaluated: bool = False
    logged: bool = False

    @property
    def number(self) -> int:
        return int(self.metrics["step"])


@dataclass
class Checkpointer:
    """Writes, prunes and exports a run's checkpoints. All ranks make the same calls."""

    trainer: Trainer
    folder: RunFolder
    saver: CheckpointSaver
    retention: Retention
    best: Best
    display: Display
    current: FinishedStep | None  # the step whose weights the model has; None during an update
    pusher: SavePusher | None  # on rank 0, with `output.hub.every_save`

    def save(self, step: FinishedStep, interim: bool = False) -> bool:
        """Begin to save the step, unless it is saved already or cannot be resumed from. Returns whether it began."""
        if step.saved or step.position is None:
            return False
        self.finish()
        self._start(step, interim)
        return True

    def finish(self) -> None:
        """Wait for the checkpoint being written, if any, delete old ones, and export or upload it as asked."""
        saved = self.saver.finish()
        if saved is None:
            return
        self.prune()
        policy = self.trainer.policy
        if saved in self.retention.interim:
            return
        if self.pusher and saved != policy.inputs.total:  # the last one is uploaded as the result
            self.pusher.push()
        if policy.recipe.output.export_every_save:
            note = policy.mesh.on_rank0(lambda: export_step(policy.recipe, policy.inputs.model, self.folder, saved))
            self.display.tell(note or "")

    def prune(self, finished: bool = False) -> None:
        """Delete the checkpoints that `output.keep` does not keep."""
        self.trainer.policy.mesh.on_rank0(lambda: self.retention.prune(self.best.step, finished))

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save the last finished step before an error ends the run."""
        try:
            yield
        except Exception:
            with saving(), suppress(Exception):  # the first error is the one to tell
                self._save_alone()
            raise

    def _start(self, step: FinishedStep, interim: bool) -> None:
        assert step.position is not None
        step.saved = True
        if interim:
            self.retention.interim.add(step.number)
        state = replace(self.trainer.train_state(step.position), interim=interim)
        if not step.logged:
            state = replace(state, unlogged=finite({"metrics": step.metrics, "completions": list(step.completions)}))
        if self.trainer.policy.mesh.rank == 0:
            self.folder.flush_logs()
        self.saver.start(state, self.trainer.policy.state())

    def _save_alone(self) -> None:
        """Save with no collective, since the other ranks may be waiting in one. Each does this as it fails in turn."""
        self.saver.finish_alone()
        step = self.current
        if step is None or step.position is None:
            return
        if not step.saved:
            try:
                self._start(step, interim=False)
                self.saver.finish_alone()
            except Exception:
                self.saver.discard(step.number)
                raise

        # torchrun ends every rank soon after the first has left, so wait for the others' parts.
        has_peers = self.trainer.policy.mesh.world > 1
        deadline = time.monotonic() + (max(PEER_WAIT, self.saver.seconds) if has_peers else 0)
        while not self.saver.publish(step.number):
            if time.monotonic() >= deadline:
                return
            time.sleep(0.1)
        self.display.say(f"Step {step.number} is saved; the run can go on from there.")
