"""Starting a run: as a rank that something else started, as the only one, or as the launcher of several."""

from typing import Any

import torch.distributed as dist

from treadle.errors import InputError
from treadle.parallel import devices
from treadle.parallel.cluster import Place, find_place
from treadle.parallel.launch import launch
from treadle.parallel.mesh import Sizes
from treadle.recipe.settings import ParallelSettings, Recipe
from treadle.recipe.values import Section


class Job(Section):
    recipe: Recipe
    evaluating: bool = False  # and not training
    step: int | None = None  # the checkpoint to evaluate
    quiet: bool = False
    callbacks: tuple[str, ...] = ()  # as `treadle.caller` names them
    deadline: float | None = None  # of the time limit, in seconds since the epoch
    overwrite: str | None = None  # set by --overwrite: a token for this command, the same after a restart


def start(recipe: Recipe, **task: Any) -> None:
    job = Job(recipe=recipe, **task)
    kind, place = devices.kind_of(recipe.train.device), find_place()
    # Only from outside can a lone process be started again, or be ended for hanging without the caller's own.
    restarts = 0 if job.evaluating else recipe.recovery.restarts
    watched = restarts or (recipe.recovery.step_timeout and not job.evaluating)
    if dist.is_initialized():
        place = Place(dist.get_rank(), dist.get_world_size(), place.local_rank, place.local_world)
    elif place.address is None and ((processes := count_processes(recipe.parallel, kind)) > 1 or watched):
        Sizes.of(recipe.parallel, processes)
        # On Ascend a given number is trusted, because counting can fail there.
        if kind in ("cuda", "mps") and processes > (found := devices.count(kind)):
            raise InputError(f"parallel.processes: the layout needs {processes} {kind} devices, and there are {found}")
        launch("treadle.training.rank", job.model_dump_json(), processes, restarts)
        return
    Sizes.of(recipe.parallel, place.world)
    if restarts and place.rank == 0:
        print("warning: recovery.restarts is left to whatever started the ranks, such as torchrun --max-restarts")
    from treadle.training.rank import run_rank  # only now: a launcher has no need of transformers

    run_rank(job, place, devices.claim(kind, place.local_rank))


def count_processes(settings: ParallelSettings, kind: str) -> int:
    if settings.processes != "auto":
        return settings.processes
    every_device = settings.shard == "auto" and kind in ("cuda", "npu")
    return max(devices.count(kind) if every_device else 1, settings.fewest)
