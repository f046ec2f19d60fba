"""The run folder of a user's own loop. Nothing is written to it before the first `Trainer.save`."""

import itertools
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from treadle.models.export.writer import DTYPES
from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.parallel.shard import Shard
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs import overwrite
from treadle.runs.best import last_finite
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.format import Checkpoint, TrainState
from treadle.runs.checkpoint.resume import check_resumable, latest_intact
from treadle.runs.checkpoint.retention import Retention
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.runs.export.writer import check_destination, export_run, export_step
from treadle.runs.folder import METRICS, RESERVED, Metrics, RunFolder, leading_first
from treadle.runs.ownership import PRIVATE, staging_folder
from treadle.runtime.errors import InputError, TreadleError, first_line
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.inputs.tokenizer_files import save_tokenizer
from treadle.training.own_loop.given_rows import GivenRows


class OwnLoopFolder:
    """Resumes, saves and exports for a `Trainer`, in the same formats as `treadle train`. All ranks call it."""

    def __init__(self, recipe: Recipe, mesh: Mesh, display: Display, stack: ExitStack) -> None:
        """Take the recipe's folder. Its lock, once it is needed, lasts as long as `stack`."""
        self.folder = RunFolder(Path(recipe.output.dir).resolve())
        self.result = self.folder.model
        self._recipe = recipe
        self._mesh = mesh
        self._display = display
        self._stack = stack
        self._saved: int | None = None  # the step of the latest checkpoint
        self._history: list[Metrics] = []
        self._logged = 0  # how many of those are in the folder
        self._keeps_prompting = False  # an earlier process saw the run's first rows, and wrote its tokenizer files
        self._locked = False
        self._begun = False
        self._overwrite_token: str | None = None  # set while an earlier run has yet to be cleared
        self._step_began = time.perf_counter()

    def resume(self, inputs: RunInputs, overwrites: bool) -> Checkpoint | None:
        """Return the checkpoint to go on from, if the folder has one and it is not to be overwritten."""
        mesh = self._mesh
        folder = self.folder
        token = secrets.token_hex(8) if overwrites else None
        with _python_advice():
            mesh.on_rank0(folder.refuse_foreign_files)
            if not mesh.on_rank0(lambda: folder.is_run):
                return None
            mesh.on_rank0(self._lock)
            if mesh.on_rank0(lambda: overwrite.is_due(folder, token)):
                mesh.on_rank0(lambda: overwrite.check(folder, self._recipe, {}))
                self._overwrite_token = token
                return None
            checkpoint = latest_intact(folder.checkpoints, mesh, self._display.warn)
            if checkpoint is None:
                mesh.on_rank0(folder.refuse_orphaned_model)
                return None
            check_resumable(checkpoint, inputs.record, evaluating=False, stopped_early=False)
        step = self._saved = checkpoint.state.step
        self._history = mesh.on_rank0(lambda: [row for row in folder.metrics() if row["step"] <= step])
        self._logged = len(self._history)
        self._keeps_prompting = step > 0
        return checkpoint

    @property
    def overwrite_token(self) -> str | None:
        """What tells this run from those that it overwrites, or has overwritten."""
        return self._overwrite_token or self.folder.note("overwrite")

    def start_clock(self) -> None:
        """Count the first step's `seconds` from now."""
        self._step_began = time.perf_counter()

    def record(self, metrics: Metrics) -> None:
        """Keep a step's metrics for the next save."""
        now = time.perf_counter()
        peak = max(self._mesh.gather(devices.peak_memory_mb(self._mesh.device)))
        measured = {"seconds": now - self._step_began, "peak_memory_mb": round(peak, 1)}
        self._history.append(leading_first(metrics | measured))
        self._step_began = now

    def save(self, state: TrainState, shards: list[Shard], rows: GivenRows) -> Path:
        """Write a checkpoint, with the metrics so far, and return its folder."""
        if state.step != self._saved:
            self._mesh.on_rank0(lambda: self._prepare_folder(rows))
            self._write_checkpoint(self.folder, state, shards)
            self._saved = state.step
            self._mesh.on_rank0(lambda: self._prune(ended=False))
        return self.folder.checkpoints / f"step-{state.step}"

    def export_result(self, inputs: RunInputs) -> None:
        """Export the step that has just been saved to `model/`, as `treadle train` does at its end."""
        step = self._saved
        assert step is not None
        note = self._mesh.on_rank0(lambda: export_step(self._recipe, inputs.model, self.folder, step, final=True))
        self._mesh.on_rank0(lambda: self._prune(ended=True))
        self._display.tell(note or "")

    def export(
        self, state: TrainState, weights: list[Shard], rows: GivenRows, out: Path, merge: bool, dtype: str | None
    ) -> None:
        """Export the present weights. If `out` or `dtype` is refused, export them beside it before raising."""
        try:
            self._mesh.on_rank0(lambda: self._check_destination(out, dtype))
        except InputError as error:
            spare = self._mesh.on_rank0(lambda: self._spare_destination(out, state.step))
            self._write_export(state, weights, rows, spare, merge, dtype if dtype in DTYPES else None)
            raise InputError(f"{error}. So that nothing is lost, the model was exported to {spare}") from None
        self._write_export(state, weights, rows, out, merge, dtype)

    def _check_destination(self, out: Path, dtype: str | None) -> None:
        if self._is_reserved(out):
            raise InputError(
                f"{out} belongs to the run in output.dir. Export to a folder with another name, or to "
                f"{self.folder.model} without merge or dtype"
            )
        check_destination(out, dtype)

    def _is_reserved(self, out: Path) -> bool:
        """Return whether an export to `out` would get in the way of the run folder's own files."""
        run = self.folder.path
        return out == run or any(out.is_relative_to(run / name) for name in RESERVED)

    def _spare_destination(self, out: Path, step: int) -> Path:
        """Return an unused path beside `out` or, where that is not allowed, beside the run folder."""
        base = self.folder.path if self._is_reserved(out) else out
        names = (f"{base.name}-step-{step}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
        return next(path for name in names if not os.path.lexists(path := base.parent / name))

    def _write_export(
        self, state: TrainState, weights: list[Shard], rows: GivenRows, out: Path, merge: bool, dtype: str | None
    ) -> None:
        """Export by way of a scratch run folder beside `out`, where all ranks can write."""
        mesh = self._mesh
        scratch = mesh.on_rank0(lambda: _scratch_beside(out))
        try:
            staged = RunFolder(scratch / self.folder.path.name)  # the model card is titled by that name
            mesh.on_rank0(lambda: self._stage(staged, rows))
            self._write_checkpoint(staged, state, weights)
            note = mesh.on_rank0(lambda: export_run(staged.path, out, state.step, merge, dtype).note)
        finally:
            if mesh.rank == 0:
                shutil.rmtree(scratch, ignore_errors=True)
        self._display.tell(note or "")

    def _lock(self) -> None:
        if not self._locked:
            self._stack.enter_context(self.folder.locked())
            self._locked = True

    def _prepare_folder(self, rows: GivenRows) -> None:
        """Write all that belongs to a checkpoint beside its tensors."""
        folder = self.folder
        with _writing_to(folder.path):
            if not self._begun:
                self._begin()
            if not self._keeps_prompting:
                with staging_folder(folder.tokenizer) as staging:
                    save_tokenizer(rows.inputs, staging, rows.first_rows)
                    folder.own_files().replace_folder(staging, folder.tokenizer)
            folder.append(METRICS, self._history[self._logged :])
            self._logged = len(self._history)
            folder.flush_logs()

    def _begin(self) -> None:
        folder = self.folder
        self._lock()
        folder.refuse_foreign_files()
        if self._overwrite_token:
            overwrite.clear(folder, self._overwrite_token)
        elif self._saved is None and saved_steps(folder.checkpoints):
            raise InputError(f"output.dir: another run has saved to {folder.path} since this Trainer began")
        done = self._saved or 0
        self._display.tell("\n".join(folder.tidy(done)))
        folder.begin(self._recipe, done)
        self._begun = True

    def _stage(self, staged: RunFolder, rows: GivenRows) -> None:
        """Write what an export reads of a run folder, beside its checkpoint."""
        with _writing_to(staged.path):
            if self._keeps_prompting:
                shutil.copytree(self.folder.tokenizer, staged.tokenizer)
            else:
                staged.tokenizer.mkdir(parents=True)
                save_tokenizer(rows.inputs, staged.tokenizer, rows.first_rows)
            staged.append(METRICS, self._history)

    def _write_checkpoint(self, folder: RunFolder, state: TrainState, shards: list[Shard]) -> None:
        saver = CheckpointSaver(folder.checkpoints, self._mesh, self._recipe.parallel.offload, size=0)
        saver.start(state, shards)
        saver.finish()

    def _prune(self, ended: bool) -> None:
        finite_step = last_finite(self._history)
        retention = Retention(self.folder.checkpoints, self._recipe.output.keep, finite_step, best=None)
        retention.prune(best=None, finished=ended and finite_step == self._saved)


def _scratch_beside(out: Path) -> Path:
    with _writing_to(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{PRIVATE}-", dir=out.parent))


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write into an error that all ranks hear of."""
    try:
        yield
    except OSError as error:
        raise TreadleError(f"{path} could not be written: {first_line(error)}") from None


@contextmanager
def _python_advice() -> Iterator[None]:
    """Name the `Trainer`'s argument in advice that names the command's option."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace("--overwrite", "overwrite=True")) from None
