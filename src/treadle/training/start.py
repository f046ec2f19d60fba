"""Starting a run: as a rank that something else started, as the only one, or as the launcher of several."""

import gc
from typing import Any

from treadle.parallel import devices
from treadle.parallel.launch.cluster import Place
from treadle.parallel.launch.launcher import launch
from treadle.parallel.launch.places import given_places, own_places
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.settings import Recipe
from treadle.runtime import terminal
from treadle.runtime.errors import LeanerRestart, OutOfMemory
from treadle.training.run.job import Job


def start(recipe: Recipe, **task: Any) -> None:
    """Run a job to its end, in this process if it can. `task` has the other fields of `Job`."""
    job = Job(recipe=recipe, **task)
    kind = devices.kind_of(recipe.train.device)
    places = given_places(recipe.parallel, kind)
    restarts = 0 if job.evaluating else recipe.recovery.restarts
    if places:
        needs_launcher = False
        if restarts and places[0].rank == 0:
            terminal.say("warning: recovery.restarts is left to whatever started the ranks: torchrun or Slurm")
        restarts = 0
    else:
        places = own_places(recipe.parallel, kind, recipe.sampler.device)
        # Only a launcher can restart a lone rank, or end one that hangs without ending the caller's process too.
        needs_launcher = bool(restarts or (recipe.recovery.step_timeout and not job.evaluating))
    MeshSizes.of(recipe.parallel, places[0].world)
    try:
        if len(places) > 1 or needs_launcher:
            launch("treadle.training.rank", job.model_dump_json(), places, restarts)
        else:
            _run_here(job, places[0], kind)
    except LeanerRestart as error:
        raise OutOfMemory(f"{error} Run the same command again; torchrun does so itself with --max-restarts.") from None


def _run_here(job: Job, place: Place, kind: str) -> None:
    """Be one rank, in this process. A lone one starts again by itself when it asks for that."""
    from treadle.training.rank import run_rank  # only now: a launcher has no need of transformers

    while True:
        try:
            return run_rank(job, place, devices.claim(kind, place.local_rank))
        except LeanerRestart as error:
            if place.world > 1:
                raise
            terminal.say(f"treadle: {error}", err=True)
        gc.collect()  # a model's hooks are cycles, and the new one should not come on top of its memory
