"""Putting a run together: the policy with its weights, its evaluation, and all that the loop needs."""

import itertools
from contextlib import ExitStack, closing

from treadle.reporting import alarms
from treadle.reporting.display import Display
from treadle.reporting.log import Log, RunOverview
from treadle.reporting.utilisation import FlopCounter
from treadle.runs.checkpoint.format import Checkpoint
from treadle.runs.checkpoint.retention import Retention
from treadle.runs.checkpoint.saver import CheckpointSaver
from treadle.training.build import build_policy
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.evaluation.predictions import Predictor
from treadle.training.inputs.run_data import RunData
from treadle.training.inputs.run_inputs import RunInputs
from treadle.training.policy import Policy
from treadle.training.run.bookkeeping import Run
from treadle.training.run.job import Job
from treadle.training.run.opening import OpenedRun
from treadle.training.run.pushing import SavePusher
from treadle.training.run.rollout_source import start_rollouts
from treadle.training.run.saving import Checkpointer
from treadle.training.run.stopping import Stop
from treadle.training.trainer import Trainer


def load_policy_and_evaluator(
    job: Job, opened: OpenedRun, checkpoint: Checkpoint | None, workers: ExitStack
) -> Evaluator:
    """Build the policy and all that measures it, then load its weights. Its workers last as long as `workers`."""
    recipe = job.recipe
    display = opened.display
    _describe_data(opened.inputs.data, display)
    policy = build_policy(recipe, opened.inputs, opened.mesh, opened.memory, display, trains=not job.evaluating)
    run = job.overwrite if opened.overwrites else opened.folder.note("overwrite")
    policy.retry.resume(opened.folder, opened.memory, run)
    rollouts = start_rollouts(policy, display, workers) if recipe.objective.sampling else None
    predictor = Predictor(policy, display, workers) if recipe.eval.generate else None
    opened.mesh.on_all_ranks(lambda: policy.load(checkpoint))
    if policy.objective.needs.cached:
        display.say("Scoring the rows with the reference model.")
        _cache_reference(policy, steps=0 if job.evaluating else opened.inputs.total)
    return Evaluator(policy, rollouts.build(display.tell) if rollouts else None, predictor)


def build_run(job: Job, opened: OpenedRun, workers: ExitStack) -> Run:
    """Build all that the loop needs, and make the folder ready for the steps to come."""
    recipe = job.recipe
    mesh = opened.mesh
    display = opened.display
    evaluator = load_policy_and_evaluator(job, opened, opened.checkpoint, workers)
    log = mesh.on_all_ranks(lambda: _start_log(job, opened, workers) if mesh.rank == 0 else None)
    if opened.checkpoint:
        display.say(f"Resuming from {opened.checkpoint.folder}")
    if opened.changes_set and recipe.eval.best:
        display.say("The held-out set has changed, so eval.best compares only the steps that are measured from now on.")

    resumed = opened.checkpoint.state if opened.checkpoint else None
    trainer = Trainer.of(evaluator.policy, resumed)
    checkpointer = _checkpointer(trainer, opened, workers)
    stop = Stop(
        mesh, display, checkpointer.saver, job.deadline, recipe.output.save_interval, job.callbacks, bool(job.overwrite)
    )
    if evaluator.rollouts:
        evaluator.rollouts.stop_on(lambda: stop.received)
    return Run(
        recipe=recipe,
        mesh=mesh,
        trainer=trainer,
        source=evaluator.rollouts or opened.inputs.data.source(recipe, mesh),
        position=resumed.position if resumed else None,
        unlogged=opened.unlogged,
        evaluator=evaluator,
        best=opened.best,
        folder=opened.folder,
        checkpointer=checkpointer,
        stop=stop,
        display=display,
        log=log,
        flop_counter=_flop_counter(trainer.policy),
    )


def _describe_data(data: RunData, display: Display) -> None:
    for topic, prepared in (("data", data.train), ("held out", data.held_out)):
        if prepared:
            for line in prepared.summary():
                display.fact(topic, line)
    counts = data.train.counts
    if warning := alarms.of_rows(counts.read, counts.overlong):
        display.fact("data", f"warning: {warning}")
    if data.streamed:
        display.fact("data", "those are the first rows; the rest are read as the run goes")


def _cache_reference(policy: Policy, steps: int) -> None:
    """Score the first `steps` training steps and the held-out rows with the reference model, and free it."""
    data = policy.inputs.data

    def attempt() -> None:
        source = data.source(policy.recipe, policy.mesh)
        train_batches = (step.samples for step in itertools.islice(source.steps(None), steps))
        held_out_batches = map(policy.packer.parts_of, data.held_out_sets().values())
        policy.objective.cache(itertools.chain(train_batches, *held_out_batches), policy.scorer)

    policy.retry.scoring("the reference's pass", attempt)
    policy.scorer.drop_reference()


def _start_log(job: Job, opened: OpenedRun, workers: ExitStack) -> Log:
    opened.prepare_folder(job)
    log = Log(job.recipe, _overview(opened.inputs), opened.display)
    workers.callback(log.close, patience=1)  # after a failure
    return log


def _checkpointer(trainer: Trainer, opened: OpenedRun, workers: ExitStack) -> Checkpointer:
    recipe = trainer.policy.recipe
    folder = opened.folder
    own_bytes = sum(shard.local.nbytes for shard in trainer.policy.state() if shard.owner)
    saver = CheckpointSaver(folder.checkpoints, opened.mesh, recipe.parallel.offload, own_bytes)
    interim = {opened.done} if opened.checkpoint and opened.checkpoint.state.interim else set()
    retention = Retention(folder.checkpoints, recipe.output.keep, opened.finite_step, opened.best.step, interim)
    pusher = None
    if recipe.output.hub and recipe.output.hub.every_save and opened.mesh.rank == 0:
        pusher = workers.enter_context(closing(SavePusher(recipe.output.hub, folder, opened.display)))
    return Checkpointer(trainer, folder, saver, retention, opened.best, opened.display, opened.unlogged, pusher)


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
