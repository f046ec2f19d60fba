"""One rank's run from start to end: what comes before and after the loop."""

import gc
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from treadle.data.convert import NOTHING_LEFT, TOO_LONG
from treadle.errors import MEMORY_ADVICE, RankError, TreadleError, first_line
from treadle.parallel import devices
from treadle.parallel.cluster import Place, find_place, joined
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch import serve
from treadle.parallel.mesh import Mesh
from treadle.training import alarms
from treadle.training.assembly import build_learner
from treadle.training.checkpoint import Checkpoint, Saver, saved_steps
from treadle.training.display import Display
from treadle.training.evaluation import Best, Evaluation
from treadle.training.export import export_step
from treadle.training.folder import EVALUATION, RunFolder, finite, replace_text
from treadle.training.log import Log
from treadle.training.loop import train_steps
from treadle.training.materials import Materials
from treadle.training.predictions import Predictor
from treadle.training.reinforcing import open_source
from treadle.training.resume import check_resumable, latest_whole
from treadle.training.run import Run
from treadle.training.scaling import LossScale
from treadle.training.start import Job
from treadle.training.stopping import Stop
from treadle.training.tokenizer_files import save_tokenizer
from treadle.training.utilisation import Arithmetic


def run_rank(job: Job, place: Place, device: torch.device) -> None:
    recipe, folder = job.recipe, RunFolder.of(job.recipe)
    with _explaining_memory(), ExitStack() as stack:
        stack.enter_context(devices.working_on(device, recipe.train.deterministic))
        stack.enter_context(joined(place, devices.BACKENDS.get(device.type), recipe.parallel))
        mesh = Mesh(recipe.parallel, device)
        display = Display(speaks=mesh.rank == 0 and not job.quiet)
        materials = mesh.together(lambda: Materials.read(recipe))
        mesh.first(lambda: stack.enter_context(folder.locked()))
        checkpoint = latest_whole(folder.checkpoints, mesh, display.warn)
        if checkpoint:
            check_resumable(checkpoint, materials.inputs)
        done, memory = checkpoint.state.step if checkpoint else 0, devices.memory(device, place.local_world)
        best = Best(recipe.eval, mesh.first(lambda: [row for row in folder.metrics() if row["step"] <= done]))

        if job.evaluating:
            step = (_result(folder, best) or done) if job.step is None else job.step
            chosen = mesh.together(lambda: folder.open(step)) if step else None
            if chosen and step != done:
                mesh.together(lambda: chosen.verify(mesh.rank, mesh.world))
            metrics = {"step": step, **_assemble(job, materials, mesh, chosen, display, memory, stack)(step)}
            mesh.first(lambda: replace_text(folder.path / EVALUATION, json.dumps(finite(metrics), indent=2) + "\n"))
            return

        display.tell("\n".join(mesh.first(lambda: folder.tidy(done))))
        if done and recipe.output.export_every_save:  # the last run may have ended between the save and its export
            mesh.first(lambda: export_step(recipe, materials.model, folder, done, old=True))
        finished = done == materials.total or best.exhausted
        if not finished:
            with ExitStack() as helpers:  # a sampler, and the rewards' and trackers' processes
                evaluation = _assemble(job, materials, mesh, checkpoint, display, memory, helpers)
                run = _begin(job, materials, evaluation, best, checkpoint, display, helpers)
                # It buys speed with memory, so not while loading, and not where FSDP was told to save memory.
                roomy = device.type == "cpu" and not run.learner.model.sharding.thrift.reshard
                with tuned_heap(memory if roomy else 0):
                    train_steps(run)
                    helpers.close()
                    del run, evaluation
                    gc.collect()  # a model's hooks are cycles, and the export should not come on top of its memory
        kept = mesh.first(lambda: _result(folder, best))
        last = mesh.first(lambda: max(saved_steps(folder.checkpoints)))
        old = finished or kept not in (None, last)
        mesh.first(lambda: export_step(recipe, materials.model, folder, kept or last, final=True, old=old))
        state = "This run is already finished: nothing to do." if finished else "Done."
        display.say(f"{state} The model{f' of step {kept}, the best,' if kept else ''} is in {folder.model}")


def _result(folder: RunFolder, best: Best) -> int | None:
    """The best step, unless its checkpoint went before `eval.best` was set."""
    return best.step if best.step in saved_steps(folder.checkpoints) else None


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an error of its own. The CPU's, Ascend's and Apple's are known by their words.
        words = re.search(r"DefaultCPUAllocator: [^.]*|std::bad_alloc|.*\bout of memory[^.]*", str(error))
        if not words and not isinstance(error, MemoryError | torch.OutOfMemoryError):
            raise
        said = words[0] if words and not isinstance(error, torch.OutOfMemoryError) else first_line(error)
        raise RankError(f"Out of memory ({said.partition('. GPU')[0]}). {MEMORY_ADVICE}") from None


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
    account = data.train.account
    cut = account.notes.get("truncated", 0) + sum(account.dropped.get(why, 0) for why in (TOO_LONG, NOTHING_LEFT))
    if warning := alarms.of_rows(account.read, cut):
        display.fact("data", f"warning: {warning}")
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
    job: Job,
    materials: Materials,
    evaluation: Evaluation,
    best: Best,
    checkpoint: Checkpoint | None,
    display: Display,
    helpers: ExitStack,
) -> Run:
    recipe, folder, learner = job.recipe, RunFolder.of(job.recipe), evaluation.learner
    mesh, source = learner.model.mesh, evaluation.sampled or materials.data.source(recipe)
    done, position = (checkpoint.state.step, checkpoint.state.position) if checkpoint else (0, None)

    def begin() -> Log:
        try:
            folder.begin(recipe, done)
            save_tokenizer(materials, folder.tokenizer)
        except Exception as error:  # the tokenizers library has no OSError
            if not isinstance(error, OSError) and "os error" not in str(error):
                raise
            raise TreadleError(f"output.dir: cannot write to {folder.path}: {first_line(error)}") from None
        log = Log(recipe, materials, display)
        helpers.callback(log.close, patience=1)  # after a failure
        return log

    log = mesh.together(lambda: begin() if mesh.rank == 0 else None)
    if checkpoint:
        display.say(f"Resuming from {checkpoint.folder}")
    size = sum(shard.local.nbytes for shard in learner.state() if shard.owner)
    saver = Saver(folder.checkpoints, mesh, recipe.output.keep, recipe.parallel.offload, size)
    saved = checkpoint.state.loss_scale if checkpoint else None
    return Run(
        *(recipe, materials, mesh, learner, source, evaluation, best, folder, display, log, saver),
        stop=Stop(mesh, display, saver, job.deadline, job.callbacks),
        arithmetic=Arithmetic.of(learner, materials.model.skeleton()),
        done=done,
        position=position,
        scale=(saved or LossScale()) if learner.model.network.dtype == torch.float16 else None,
    )


def _serve(text: str) -> None:
    job, place = Job.model_validate_json(text), find_place()
    run_rank(job, place, devices.claim(devices.kind_of(job.recipe.train.device), place.local_rank))


if __name__ == "__main__":
    serve(_serve)
