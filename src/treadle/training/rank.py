"""One rank's run from start to end: what comes before and after the loop."""

import gc
import itertools
from contextlib import ExitStack

import torch

from treadle.models.weights.source_model import SourceModel
from treadle.parallel import devices
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch.cluster import Place, find_place, process_group
from treadle.parallel.launch.launcher import serve
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.reporting import alarms
from treadle.reporting.display import Display
from treadle.reporting.log import Log, RunOverview
from treadle.reporting.utilisation import FlopCounter
from treadle.runs.best import ResultStep, last_finite, result_of
from treadle.runs.checkpoint.files import saved_steps
from treadle.runs.checkpoint.format import Checkpoint
from treadle.runs.checkpoint.retention import Retention
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.runs.export.writer import export_step
from treadle.runs.folder import RunFolder
from treadle.runs.held_out import SetHistory, feature_predictions, report_evaluation
from treadle.runtime.errors import TreadleError
from treadle.training.build import build_policy
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.evaluation.predictions import Predictor
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.loop import train_steps
from treadle.training.out_of_memory import explaining_memory
from treadle.training.policy import Policy
from treadle.training.run.bookkeeping import Run, not_finite
from treadle.training.run.job import Job
from treadle.training.run.opening import OpenedRun, open_run
from treadle.training.run.rollout_source import start_rollouts
from treadle.training.run.saving import Checkpointer
from treadle.training.run.stopping import Stop
from treadle.training.trainer import Trainer


def run_rank(job: Job, place: Place, device: torch.device) -> None:
    """Train or evaluate, as one of the ranks."""
    recipe = job.recipe
    with explaining_memory(), ExitStack() as stack:
        stack.enter_context(devices.working_on(device, recipe.train.deterministic))
        stack.enter_context(process_group(place, devices.BACKENDS.get(device.type), recipe.parallel))
        mesh = Mesh(recipe.parallel, device)
        display = Display(speaks=mesh.rank == 0 and not job.quiet)
        opened = open_run(job, mesh, display, stack)
        memory = devices.memory(device, place.local_world)
        if job.evaluating:
            _evaluate(job, opened, memory)
        else:
            _train(job, opened, memory)


def _train(job: Job, opened: OpenedRun, memory: int) -> None:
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
        with ExitStack() as helpers:  # a sampler, and the rewards' and trackers' processes
            evaluation = _assemble(job, opened.inputs, mesh, opened.checkpoint, display, memory, helpers)
            run = _begin(job, opened, evaluation, helpers)
            with tuned_heap(run.trainer.policy.heap_to_keep):
                train_steps(run)
                helpers.close()
                del run, evaluation
                gc.collect()  # a model's hooks are cycles, and the export should not come on top of its memory
    display.tell(mesh.on_rank0(lambda: _write_result(recipe, source, folder, trained=opened.has_work)))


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
    if held := SetHistory.read(folder).at(result.step):
        feature_predictions(folder, result.step, held)
    state = "Done." if trained else "This run is already finished: nothing to do."
    which = f" of {result}," if recipe.eval.best else ""
    return "\n".join(filter(None, [note, f"{state} The model{which} is in {folder.model}"]))


def _evaluate(job: Job, opened: OpenedRun, memory: int) -> None:
    folder = opened.folder
    mesh = opened.mesh
    display = opened.display
    untrained = ResultStep(0, "the model before training")
    result = mesh.on_rank0(lambda: result_of(folder, opened.done)) or untrained
    chosen = {None: result, 0: untrained}.get(job.step) or ResultStep(job.step or 0, "as asked")
    checkpoint = mesh.on_all_ranks(lambda: folder.open(chosen.step)) if chosen.step else None
    if checkpoint and chosen.step != opened.done:
        mesh.on_all_ranks(lambda: checkpoint.verify(mesh.rank, mesh.world))
    held = opened.held_out
    assert held is not None
    with ExitStack() as helpers:
        evaluation = _assemble(job, opened.inputs, mesh, checkpoint, display, memory, helpers)
        display.say(f"Evaluating {chosen}, on {held.name}.")
        metrics = evaluation(chosen.step)

    def write() -> str:
        own_set = opened.sets.at(chosen.step) or held
        has_own_answers = folder.settings().get("eval", {}).get("generate")  # other settings do not replace those
        same_set = own_set.id == held.id if has_own_answers else own_set.rows == held.rows
        is_the_runs = chosen.step == result.step and same_set
        try:
            return report_evaluation(folder, chosen.step, held, metrics, evaluation.answers, is_the_runs)
        except OSError as error:
            raise TreadleError(f"output.dir: the evaluation could not be written: {error}") from None

    display.tell(mesh.on_rank0(write))


def _assemble(
    job: Job,
    inputs: RunInputs,
    mesh: Mesh,
    checkpoint: Checkpoint | None,
    display: Display,
    memory: int,
    helpers: ExitStack,
) -> Evaluator:
    """The model with its weights, and all that measures it."""
    recipe = job.recipe
    data = inputs.data
    for topic, prepared in (("data", data.train), ("held out", data.held_out)):
        for line in prepared.summary() if prepared else ():
            display.fact(topic, line)
    counts = data.train.counts
    if warning := alarms.of_rows(counts.read, counts.overlong):
        display.fact("data", f"warning: {warning}")
    if data.streamed:
        display.fact("data", "those are the first rows; the rest are read as the run goes")
    policy = build_policy(recipe, inputs, mesh, memory, display, trains=not job.evaluating)
    rollouts = start_rollouts(policy, display, helpers) if recipe.objective.sampling else None
    predictor = Predictor(policy, display, helpers) if recipe.eval.generate else None
    mesh.on_all_ranks(lambda: policy.load(checkpoint))
    if policy.objective.needs.cached:
        display.say("Scoring the rows with the reference model.")
        steps = itertools.islice(data.source(recipe).steps(None), 0 if job.evaluating else inputs.total)
        held_out = map(policy.packer.parts_of, data.held_out_sets().values())
        policy.objective.cache(itertools.chain((step.samples for step in steps), *held_out), policy.scorer)
        policy.scorer.drop_reference()
    return Evaluator(policy, rollouts.build(display.tell) if rollouts else None, predictor)


def _begin(job: Job, opened: OpenedRun, evaluation: Evaluator, helpers: ExitStack) -> Run:
    """Make the folder ready for the steps to come, and gather what the loop needs."""
    recipe = job.recipe
    folder = opened.folder
    mesh = opened.mesh
    display = opened.display
    inputs = opened.inputs
    policy = evaluation.policy
    checkpoint = opened.checkpoint

    def begin() -> Log:
        opened.prepare_folder(job)
        log = Log(recipe, _overview(inputs), display)
        helpers.callback(log.close, patience=1)  # after a failure
        return log

    log = mesh.on_all_ranks(lambda: begin() if mesh.rank == 0 else None)
    if checkpoint:
        display.say(f"Resuming from {checkpoint.folder}")
    if opened.changes_set and recipe.eval.best:
        display.say("The held-out set has changed, so eval.best compares only the steps that are measured from now on.")

    state = checkpoint.state if checkpoint else None
    size = sum(shard.local.nbytes for shard in policy.state() if shard.owner)
    saver = CheckpointSaver(folder.checkpoints, mesh, recipe.parallel.offload, size)
    interim = {state.step} if state and state.interim else set()
    stop = Stop(mesh, display, saver, job.deadline, recipe.output.save_interval, job.callbacks, bool(job.overwrite))
    if evaluation.rollouts:
        evaluation.rollouts.stop_on(lambda: stop.received)
    trainer = Trainer.of(policy, state)
    retention = Retention(folder.checkpoints, recipe.output.keep, opened.finite_step, opened.best.step, interim)
    return Run(
        recipe=recipe,
        mesh=mesh,
        trainer=trainer,
        source=evaluation.rollouts or inputs.data.source(recipe),
        position=state.position if state else None,
        unlogged=opened.unlogged,
        evaluator=evaluation,
        best=opened.best,
        folder=folder,
        checkpointer=Checkpointer(trainer, folder, saver, retention, opened.best, display, opened.unlogged),
        stop=stop,
        display=display,
        log=log,
        flop_counter=_flop_counter(policy),
    )


def _overview(inputs: RunInputs) -> RunOverview:
    held_out = inputs.data.held_out
    return RunOverview(
        total=inputs.total,
        excerpts=inputs.excerpts(),
        train_sets=list(inputs.data.train.sets),
        held_out_sets=list(held_out.sets) if held_out else [],
    )


def _flop_counter(policy: Policy) -> FlopCounter:
    trained = policy.shapes_on_all_ranks([shard for shard in policy.changing if shard.tensor.requires_grad])
    whole_model = policy.inputs.model.architecture
    return FlopCounter.of(whole_model, trained, policy.traits.calls, policy.mesh, policy.model.network.dtype)


def _serve(text: str) -> None:
    job = Job.model_validate_json(text)
    place = find_place()
    run_rank(job, place, devices.claim(devices.kind_of(job.recipe.train.device), place.local_rank))


if __name__ == "__main__":
    serve(_serve)
