"""One rank's run from start to end: what comes before and after the loop."""

import gc
from contextlib import ExitStack

import torch

from treadle.data.source import Source
from treadle.errors import RankError
from treadle.parallel import devices
from treadle.parallel.cluster import Place, find_place, joined
from treadle.parallel.heap import tuned_heap
from treadle.parallel.launch import serve
from treadle.parallel.mesh import Mesh
from treadle.recipe.settings import Recipe
from treadle.training.checkpoint import Checkpoint, Saver
from treadle.training.display import Display
from treadle.training.folder import RunFolder
from treadle.training.learner import Learner
from treadle.training.loop import train_steps
from treadle.training.materials import Materials
from treadle.training.reinforcing import open_source
from treadle.training.resume import check_resumable
from treadle.training.run import Run


def run_rank(recipe: Recipe, place: Place, device: torch.device) -> None:
    folder = RunFolder.of(recipe)
    with ExitStack() as stack:
        stack.enter_context(devices.working_on(device, recipe.train.deterministic))
        stack.enter_context(joined(place, devices.BACKENDS.get(device.type), recipe.parallel))
        mesh = Mesh(recipe.parallel, device)
        display = Display(speaks=mesh.rank == 0)
        materials = mesh.together(lambda: Materials.read(recipe))
        mesh.first(lambda: stack.enter_context(folder.locked()))
        checkpoint = mesh.together(folder.open)
        if checkpoint:
            check_resumable(checkpoint, materials.inputs)

        finished = checkpoint is not None and checkpoint.state.step == materials.total
        if not finished:
            memory = devices.memory(device, place.local_world)
            try:
                helpers = stack.enter_context(ExitStack())  # a sampler, and the rewards' processes
                run = _assemble(recipe, materials, mesh, folder, checkpoint, display, memory, helpers)
                # It buys speed with memory, so not while loading, and not where FSDP was told to save memory.
                roomy = device.type == "cpu" and not run.learner.model.sharding.thrift.reshard
                with tuned_heap(memory if roomy else 0):
                    train_steps(run)
                    helpers.close()
                    del run
                    gc.collect()  # a model's hooks are cycles, and the export should not come on top of its memory
            except torch.OutOfMemoryError as error:
                raise RankError(
                    f"{str(error).partition('. GPU')[0]}. Lower batch.micro_tokens or data.max_length, set "
                    "train.recompute: full or parallel.offload: true, use lora, or shard over more devices."
                ) from None
        mesh.first(lambda: materials.export(recipe, folder, None))
        state = "This run is already finished: nothing to do." if finished else "Done."
        display.say(f"{state} The model is in {folder.model}")


def _assemble(
    recipe: Recipe,
    materials: Materials,
    mesh: Mesh,
    folder: RunFolder,
    checkpoint: Checkpoint | None,
    display: Display,
    memory: int,
    helpers: ExitStack,
) -> Run:
    for topic, prepared in (("data", materials.data.train), ("held out", materials.data.held_out)):
        for line in prepared.summary() if prepared else ():
            display.fact(topic, line)
    learner = Learner.build(recipe, materials.model, mesh, materials.longest, memory, display)
    sampling = (
        open_source(recipe, materials, learner, display, memory, helpers) if materials.data.train.prompts else None
    )
    mesh.together(lambda: learner.load(materials.model, checkpoint, recipe.train.seed))
    source: Source
    if sampling:
        source = sampled = sampling()
        evaluate = sampled.evaluate
    else:
        source, held_out = materials.data.source(recipe), materials.data.held_out_samples()
        evaluate = lambda done: learner.evaluate(held_out)  # noqa: E731

    done, position = (checkpoint.state.step, checkpoint.state.position) if checkpoint else (0, None)
    for name in mesh.first(lambda: folder.begin(recipe, done)):
        display.say(f"Removed {name}, a checkpoint that was not finished.")
    mesh.first(lambda: materials.save_tokenizer(folder))
    if checkpoint:
        display.say(f"Resuming from {checkpoint.folder}")
    saver = Saver(folder.checkpoints, mesh, recipe.output.keep, recipe.parallel.offload)
    return Run(recipe, materials, mesh, learner, source, evaluate, folder, display, saver, done, position)


def _serve(job: str) -> None:
    recipe, place = Recipe.model_validate_json(job), find_place()
    run_rank(recipe, place, devices.claim(devices.kind_of(recipe.train.device), place.local_rank))


if __name__ == "__main__":
    serve(_serve)
