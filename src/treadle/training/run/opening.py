"""Opening a run: its inputs, its folder, and the checkpoint that it goes on from."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from treadle.parallel import devices
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs import overwrite
from treadle.runs.best import Best, last_finite
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.format import Checkpoint, DamagedCheckpoint
from treadle.runs.checkpoint.resume import (
    check_resumable,
    check_settings,
    earlier_release_advice,
    latest_intact,
)
from treadle.runs.folder import Metrics, RunFolder
from treadle.runs.held_out import HeldOutSet, SetHistory, forget_evaluations
from treadle.runs.ownership import NotOurs, staging_folder
from treadle.runtime.errors import InputError, TreadleError, first_line
from treadle.training.inputs.hub_listings import shared_hub_listings
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.inputs.tokenizer_files import save_tokenizer
from treadle.training.run.job import Job
from treadle.training.run.saving import FinishedStep


@dataclass(frozen=True)
class OpenedRun:
    """A run whose folder is locked, and not yet changed. All ranks agree on it."""

    folder: RunFolder
    mesh: Mesh
    memory: int  # the bytes of the device that are this rank's
    display: Display
    inputs: RunInputs
    checkpoint: Checkpoint | None
    unlogged: FinishedStep | None  # the checkpoint's step, if its evaluation and its metrics are still owed
    has_work: bool
    overwrites: bool
    held_out: HeldOutSet | None
    sets: SetHistory
    best: Best
    finite_step: int  # the last that was not skipped

    @property
    def done(self) -> int:
        """The number of steps trained."""
        return self.checkpoint.state.step if self.checkpoint else 0

    @property
    def logged(self) -> int:
        """The number of steps whose metrics stand."""
        return self.done - 1 if self.unlogged else self.done

    @property
    def changes_set(self) -> bool:
        """Whether the steps to come are measured on another held-out set than the earlier ones."""
        return self.sets.at(self.logged) not in (None, self.sets.at(self.logged + 1))

    def prepare_folder(self, job: Job) -> None:
        """Write what comes before the first step. Rank 0 calls it, once nothing else can refuse the run."""
        folder = self.folder
        try:
            if self.overwrites:
                assert job.overwrite
                overwrite.clear(folder, job.overwrite)
            folder.begin(job.recipe, self.logged)
            forget_evaluations(folder, self.logged)
            self.sets.write(folder)
            with staging_folder(folder.tokenizer) as staging:
                save_tokenizer(self.inputs, staging)
                folder.own_files().replace_folder(staging, folder.tokenizer)
        except NotOurs as error:
            raise _in_the_way(error) from None
        except Exception as error:  # the tokenizers library has no OSError
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise TreadleError(f"output.dir: cannot write to {folder.path}: {first_line(error)}") from None


def open_run(job: Job, mesh: Mesh, local_ranks: int, display: Display, stack: ExitStack) -> OpenedRun:
    """Read the inputs, lock the folder for as long as `stack` lasts, and check that its run can go on."""
    recipe = job.recipe
    folder = RunFolder.of(job.recipe)
    mesh.on_rank0(folder.refuse_foreign_files)
    stack.enter_context(shared_hub_listings(recipe, mesh))
    inputs = mesh.on_all_ranks(lambda: _read_inputs(job, folder))
    mesh.on_rank0(lambda: stack.enter_context(folder.locked()))

    overwrites = mesh.on_rank0(lambda: overwrite.is_due(folder, job.overwrite))
    checkpoint = None if overwrites else latest_intact(folder.checkpoints, mesh, display.warn)
    if overwrites:
        data_files = {rows.key: list(rows.digests) for rows in (inputs.data.train, inputs.data.held_out) if rows}
        mesh.on_rank0(lambda: overwrite.check(folder, recipe, data_files))
    elif checkpoint is None:
        folder.refuse_orphaned_model()

    done = checkpoint.state.step if checkpoint else 0
    history = mesh.on_rank0(lambda: [row for row in folder.metrics() if row["step"] <= done])
    unlogged = _unlogged(checkpoint, history)
    digest = inputs.data.held_out_digest
    held_out = HeldOutSet.of(recipe, digest) if digest else None
    saved_recipe = Recipe.model_validate(checkpoint.state.inputs.recipe) if checkpoint else None
    logged = done - 1 if unlogged else done
    sets = mesh.on_rank0(lambda: SetHistory.read(folder)).continued(logged, held_out, saved_recipe, recipe)
    saved = mesh.on_rank0(lambda: list(saved_steps(folder.checkpoints)))
    best = Best(recipe.eval.best, recipe.eval.patience, sets).recall(history, saved)

    has_work = True
    if checkpoint:
        has_work = check_resumable(checkpoint, inputs.record, job.evaluating, best.exhausted) or bool(unlogged)
        inputs = inputs.as_recorded(checkpoint.state.inputs)
    if has_work and not job.evaluating:
        mesh.on_rank0(lambda: _check_replaceable(folder))
    return OpenedRun(
        folder=folder,
        mesh=mesh,
        memory=devices.memory(mesh.device, local_ranks),
        display=display,
        inputs=inputs,
        checkpoint=checkpoint,
        unlogged=unlogged,
        has_work=has_work,
        overwrites=overwrites,
        held_out=held_out,
        sets=sets,
        best=best,
        finite_step=last_finite(history),
    )


def _read_inputs(job: Job, folder: RunFolder) -> RunInputs:
    """Read the inputs. If they are refused in a folder that holds a run, give the advice that suits that run."""
    try:
        return RunInputs.read(job.recipe)
    except InputError as error:
        with suppress(DamagedCheckpoint):
            if not job.overwrite and (checkpoint := folder.open()):
                check_settings(checkpoint, job.recipe, job.evaluating)  # a changed key is the likelier cause
                if checkpoint.format == 1 and not str(error).startswith("data.eval"):  # that may change
                    raise InputError(f"{error}\n{earlier_release_advice(checkpoint)}") from None
        raise


def _unlogged(checkpoint: Checkpoint | None, history: list[Metrics]) -> FinishedStep | None:
    """Return the checkpoint's step, if the run was killed between its save and its line in the metrics."""
    if checkpoint is None or checkpoint.state.unlogged is None:
        return None
    state = checkpoint.state
    unlogged = checkpoint.state.unlogged
    if history and history[-1]["step"] == state.step:
        return None
    metrics = {name: math.nan if value is None else value for name, value in unlogged["metrics"].items()}
    return FinishedStep(metrics, unlogged["completions"], state.position, saved=True)


def _check_replaceable(folder: RunFolder) -> None:
    """Refuse now, and not after the training, a file of the user's that the result would have to replace."""
    try:
        for out in (folder.model, folder.tokenizer):
            folder.own_files().check_replaceable(out)
    except NotOurs as error:
        raise _in_the_way(error) from None
    except OSError as error:
        raise TreadleError(f"output.dir: cannot write to {folder.path}: {error}") from None


def _in_the_way(error: NotOurs) -> InputError:
    return InputError(f"output.dir: {error}, and run the command again.")
