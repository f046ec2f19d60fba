"""Starting a run: as a rank that something else started, as the only one, or as the launcher of several."""

from typing import Any

import torch.distributed as dist

from treadle.parallel import devices
from treadle.parallel.launch import slurm
from treadle.parallel.launch.cluster import Place, find_place, find_slurm_task
from treadle.parallel.launch.launcher import launch
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.recipe.settings import Recipe
from treadle.runtime import terminal
from treadle.runtime.errors import InputError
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
        places = _own_places(recipe.parallel, kind)
        # Only a launcher can restart a lone rank, or end one that hangs without ending the caller's process too.
        needs_launcher = bool(restarts or (recipe.recovery.step_timeout and not job.evaluating))
    MeshSizes.of(recipe.parallel, places[0].world)
    if len(places) > 1 or needs_launcher:
        launch("treadle.training.rank", job.model_dump_json(), places, restarts)
        return
    from treadle.training.rank import run_rank  # only now: a launcher has no need of transformers

    run_rank(job, places[0], devices.claim(kind, places[0].local_rank))


def given_places(settings: ParallelSettings, kind: str) -> list[Place]:
    """Return the ranks that fall to this process if the caller, torchrun or Slurm has started several; or else none."""
    place = find_place()
    if dist.is_initialized():
        return [Place(dist.get_rank(), dist.get_world_size(), place.local_rank, place.local_world)]
    if place.address:
        return [place]
    task = find_slurm_task()
    return slurm.places_of(task, settings, kind) if task else []


def _own_places(settings: ParallelSettings, kind: str) -> list[Place]:
    """Return the ranks that treadle starts on this machine."""
    processes = count_processes(settings, kind)
    MeshSizes.of(settings, processes)
    # On Ascend a given number is trusted, because counting can fail there.
    if kind in ("cuda", "mps") and processes > (found := devices.count(kind)):
        raise InputError(
            f"parallel.processes: the layout needs {processes} {kind} devices, and there are {found}. "
            "Lower the sizes in parallel, or leave them at their defaults."
        )
    return [Place(rank, processes, rank, processes) for rank in range(processes)]


def count_processes(settings: ParallelSettings, kind: str) -> int:
    if settings.processes != "auto":
        return settings.processes
    every_device = settings.shard == "auto" and kind in ("cuda", "npu")
    return max(devices.count(kind) if every_device else 1, settings.fewest)
