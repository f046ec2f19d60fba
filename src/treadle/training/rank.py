"""One rank's run from start to end: what comes before and after the loop."""

import gc
import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from treadle.errors import RankError
from treadle.parallel import devices
from treadle.parallel.cluster import Place, find_place, joined
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch import serve
from treadle.parallel.mesh import Mesh
from treadle.training.assembly import build_learner
from treadle.training.checkpoint import Checkpoint, Saver, saved_steps
from treadle.training.display import Display
from treadle.training.evaluation import Best, Evaluation
from treadle.training.folder import EVALUATION, RunFolder, finite, replace_text
from treadle.training.loop import train_steps
from treadle.training.materials import Materials
from treadle.training.predictions import Predictor
from treadle.training.reinforcing import open_source
from treadle.training.resume import check_resumable
from treadle.training.run import Run
from treadle.training.scaling import LossScale
from treadle.training.start import Job


def run_rank(job: Job, place: Place, device: torch.device) -> None:
    recipe, folder = job.recipe, RunFolder.of(job.recipe)
    with ExitStack() as stack:
        stack.enter_context(devices.working_on(device, recipe.train.deterministic))
        stack.enter_context(joined(place, devices.BACKENDS.get(device.type), recipe.parallel))
        mesh = Mesh(recipe.parallel, device)
        display = Display(speaks=mesh.rank == 0 and not job.quiet)
        materials = mesh.together(lambda: Materials.read(recipe))
        mesh.first(lambda: stack.enter_context(folder.locked()))
        checkpoint = mesh.together(folder.open)
        if checkpoint:
            check_resumable(checkpoint, materials.inputs)
        done, memory = checkpoint.state.step if checkpoint else 0, devices.memory(device, place.local_world)
        best = Best(recipe.eval, mesh.first(lambda: [row for row in folder.metrics() if row["step"] <= done]))

        if job.evaluating:
            step = (_result(folder, best) or done) if job.step is None else job.step
            with _explaining_memory():
                chosen = mesh.together(lambda: folder.open(step)) if step else None
                metrics = {"step": step, **_assemble(job, materials, mesh, chosen, display, memory, stack)(step)}
            mesh.first(lambda: replace_text(folder.path / EVALUATION, json.dumps(finite(metrics), indent=2) + "\n"))
            return

        finished = done == materials.total or best.exhausted
        if not finished:
            with _explaining_memory(), ExitStack() as helpers:  # a sampler, and the rewards' processes
                evaluation = _assemble(job, materials, mesh, checkpoint, display, memory, helpers)
                run = _begin(job, materials, evaluation, best, checkpoint, display)
                # It buys speed with memory, so not while loading, and not where FSDP was told to save memory.
                roomy = device.type == "cpu" and not run.learner.model.sharding.thrift.reshard
                with tuned_heap(memory if roomy else 0):
                    train_steps(run)
                    helpers.close()
                    del run, evaluation
                    gc.collect()  # a model's hooks are cycles, and the export should not come on top of its memory
        kept = mesh.first(lambda: _result(folder, best))
        mesh.first(lambda: materials.export(recipe, folder, kept, final=True))
        state = "This run is already finished: nothing to do." if finished else "Done."
        display.say(f"{state} The model{f' of step {kept}, the best,' if kept else ''} is in {folder.model}")


def _result(folder: RunFolder, best: Best) -> int | None:
    """The best step, unless its checkpoint went before `eval.best` was set."""
    return best.step if best.step in saved_steps(folder.checkpoints) else None


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RankError(
            f"{str(error).partition('. GPU')[0]}. Lower batch.micro_tokens or data.max_length, set "
            "train.recompute: full or parallel.offload: true, use lora, or shard over more devices."
        ) from None


def _assemble(
    job: Job,
    materials: Materials,
    mesh: Mesh,
    checkpoint: Checkpoint | None,
    display: Display,
    memory: int,
    helpers: ExitStack,
) -> Evaluation:
    """The model with its weights, and all that measures it."""
    recipe, data = job.recipe, materials.data
    for topic, prepared in (("data", data.train), ("held out", data.held_out)):
        for line in prepared.summary() if prepared else ():
            display.fact(topic, line)
    if data.streamed:
        display.fact("data", "those are the first rows; the rest are read as the run goes")
    learner = build_learner(recipe, materials, mesh, memory, display, trains=not job.evaluating)
    sampling = open_source(recipe, materials, learner, display, memory, helpers) if recipe.objective.sampling else None
    predictor = Predictor(recipe, materials, learner, display, memory, helpers) if recipe.eval.generate else None
    mesh.together(lambda: learner.load(recipe, materials, checkpoint))
    if learner.objective.needs.cached:
        display.say("Scoring the rows with the reference model.")
        steps = itertools.islice(data.source(recipe).steps(None), 0 if job.evaluating else materials.total)
        learner.objective.cache(
            itertools.chain((s.samples for s in steps), data.held_out_sets().values()), learner.scoring
        )
        learner.scoring.drop_reference()
    return Evaluation(data, learner, sampling and sampling(), predictor)


def _begin(
    job: Job, materials: Materials, evaluation: Evaluation, best: Best, checkpoint: Checkpoint | None, display: Display
) -> Run:
    recipe, folder, learner = job.recipe, RunFolder.of(job.recipe), evaluation.learner
    mesh, source = learner.model.mesh, evaluation.sampled or materials.data.source(recipe)
    done, position = (checkpoint.state.step, checkpoint.state.position) if checkpoint else (0, None)
    for name in mesh.first(lambda: folder.begin(recipe, done)):
        display.say(f"Removed {name}, a checkpoint that was not finished.")
    mesh.first(lambda: materials.save_tokenizer(folder))
    if checkpoint:
        display.say(f"Resuming from {checkpoint.folder}")
    saver = Saver(folder.checkpoints, mesh, recipe.output.keep, recipe.parallel.offload)
    saved = checkpoint.state.loss_scale if checkpoint else None
    scale = (saved or LossScale()) if learner.model.network.dtype == torch.float16 else None
    return Run(
        recipe, materials, mesh, learner, source, evaluation, best, folder, display, saver, done, position, scale
    )


def _serve(text: str) -> None:
    job, place = Job.model_validate_json(text), find_place()
    run_rank(job, place, devices.claim(devices.kind_of(job.recipe.train.device), place.local_rank))


if __name__ == "__main__":
    serve(_serve)
