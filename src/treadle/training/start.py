"""Starting a run: as a rank that something else started, as the only one, or as the launcher of several."""

from typing import Any

from treadle.parallel import devices
from treadle.parallel.launch.launcher import launch
from treadle.parallel.launch.places import given_places, own_places
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.settings import Recipe
from treadle.runtime import terminal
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
        places = own_places(recipe.parallel, kind)
        # Only a launcher can restart a lone rank, or end one that hangs without ending the caller's process too.
        needs_launcher = bool(restarts or (recipe.recovery.step_timeout and not job.evaluating))
    MeshSizes.of(recipe.parallel, places[0].world)
    if len(places) > 1 or needs_launcher:
        launch("treadle.training.rank", job.model_dump_json(), places, restarts)
        return
    from treadle.training.rank import run_rank  # only now: a launcher has no need of transformers

    run_rank(job, places[0], devices.claim(kind, places[0].local_rank))
