"""One rank's run from start to end: what comes before and after the loop."""

import gc
from contextlib import ExitStack

import torch

from treadle.models.weights.source_model import SourceModel
from treadle.parallel import devices
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch.cluster import Place, find_place, process_group
from treadle.parallel.launch.launcher import serve
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.reporting.display import Display
from treadle.runs.best import ResultStep, last_finite, result_of
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.export.writer import export_step
from treadle.runs.folder import RunFolder
from treadle.runs.held_out import SetHistory, feature_predictions, report_evaluation
from treadle.runtime.errors import TreadleError
from treadle.training.loop import train_steps
from treadle.training.out_of_memory import explaining_memory
from treadle.training.run.bookkeeping import not_finite
from treadle.training.run.job import Job
from treadle.training.run.opening import OpenedRun, open_run
from treadle.training.run.pushing import check_hub, push_result
from treadle.training.run.setup import build_run, load_policy_and_evaluator


def run_rank(job: Job, place: Place, device: torch.device) -> None:
    """Train or evaluate, as one of the ranks."""
    recipe = job.recipe
    with explaining_memory(), ExitStack() as stack:
        stack.enter_context(devices.working_on(device, recipe.train.deterministic))
        stack.enter_context(devices.forked_rng(device))
        stack.enter_context(process_group(place, devices.BACKENDS.get(device.type), recipe.parallel))
        mesh = Mesh(recipe.parallel, device)
        display = Display(speaks=mesh.rank == 0 and not job.quiet)
        if (hub := recipe.output.hub) and not job.evaluating:
            mesh.on_rank0(lambda: check_hub(hub, recipe, display))
        opened = open_run(job, mesh, place.local_world, display, stack)
        if job.evaluating:
            _evaluate(job, opened)
        else:
            _train(job, opened)


def _train(job: Job, opened: OpenedRun) -> None:
    """Train the remaining steps, if any, then export the result, and upload it if the recipe asks."""
    recipe = job.recipe
    folder = opened.folder
    mesh = opened.mesh
    display = opened.display
    source = opened.inputs.model
    if not opened.overwrites:
        display.tell("\n".join(mesh.on_rank0(lambda: folder.tidy(opened.done))))
    if opened.checkpoint and recipe.output.export_every_save and not opened.checkpoint.state.interim:
        # The last run may have ended between the save and its export.
        display.tell(mesh.on_rank0(lambda: export_step(recipe, source, folder, opened.done, old=True)) or "")

    if opened.has_work:
        with ExitStack() as workers:  # a sampler, and the rewards' and trackers' processes
            run = build_run(job, opened, workers)
            with tuned_heap(run.trainer.policy.heap_to_keep):
                train_steps(run)
                workers.close()
                del run
                gc.collect()  # a model's hooks are cycles, and the export should not come on top of its memory
    display.tell(mesh.on_rank0(lambda: _write_result(recipe, source, folder, trained=opened.has_work)))
    if hub := recipe.output.hub:
        mesh.on_rank0(lambda: push_result(hub, folder, display))


def _write_result(recipe: Recipe, source: SourceModel, folder: RunFolder, trained: bool) -> str:
    """Export the run's result to `model/`, and return the closing message."""
    history = folder.metrics()
    if history and history[-1].get("skipped"):
        raise not_finite(folder, history[-1]["step"] - last_finite(history))
    if not trained and folder.best_metric() != recipe.eval.best:
        folder.write_recipe(recipe)
    result = result_of(folder)
    assert result is not None
    just_saved = trained and result.step == max(saved_steps(folder.checkpoints))
    note = export_step(recipe, source, folder, result.step, final=True, old=not just_saved)
    if held_out_set := SetHistory.read(folder).at(result.step):
        feature_predictions(folder, result.step, held_out_set)
    finished = f"This run is already finished: nothing to {'train' if recipe.output.hub else 'do'}."
    state = "Done." if trained else finished
    which = f" of {result}," if recipe.eval.best else ""
    return "\n".join(filter(None, [note, f"{state} The model{which} is in {folder.model}"]))


def _evaluate(job: Job, opened: OpenedRun) -> None:
    """Measure one checkpoint, by default the run's result, on the held-out rows, and write the evaluation."""
    folder = opened.folder
    mesh = opened.mesh
    display = opened.display
    untrained = ResultStep(0, "the model before training")
    result = mesh.on_rank0(lambda: result_of(folder, opened.done)) or untrained
    if job.step is None:
        evaluated = result
    elif job.step == 0:
        evaluated = untrained
    else:
        evaluated = ResultStep(job.step, "as asked")
    checkpoint = mesh.on_all_ranks(lambda: folder.open(evaluated.step)) if evaluated.step else None
    if checkpoint and evaluated.step != opened.done:
        mesh.on_all_ranks(lambda: checkpoint.verify(mesh.rank, mesh.world))
    held_out_set = opened.held_out
    assert held_out_set is not None
    with ExitStack() as workers:
        evaluator = load_policy_and_evaluator(job, opened, checkpoint, workers)
        display.say(f"Evaluating {evaluated}, on {held_out_set.name}.")
        metrics = evaluator(evaluated.step)

    def write() -> str:
        own_set = opened.sets.at(evaluated.step) or held_out_set
        has_own_answers = folder.settings().get("eval", {}).get("generate")  # other settings do not replace those
        same_set = own_set.id == held_out_set.id if has_own_answers else own_set.rows == held_out_set.rows
        is_the_runs = evaluated.step == result.step and same_set
        try:
            return report_evaluation(folder, evaluated.step, held_out_set, metrics, evaluator.answers, is_the_runs)
        except OSError as error:
            raise TreadleError(f"output.dir: the evaluation could not be written: {error}") from None

    display.tell(mesh.on_rank0(write))


def _serve(text: str) -> None:
    job = Job.model_validate_json(text)
    place = find_place()
    run_rank(job, place, devices.claim(devices.kind_of(job.recipe.train.device), place.local_rank))


if __name__ == "__main__":
    serve(_serve)
