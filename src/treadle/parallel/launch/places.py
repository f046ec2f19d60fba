"""Which ranks fall to this process: those that another launcher gave it, or those that treadle starts."""

import torch.distributed as dist

from treadle.parallel import devices
from treadle.parallel.launch import slurm
from treadle.parallel.launch.cluster import Place, find_place, find_slurm_task
from treadle.parallel.mesh import MeshSizes
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime.errors import InputError


def given_places(settings: ParallelSettings, kind: str) -> list[Place]:
    """Return the ranks that fall to this process if the caller, torchrun or Slurm has started several; or else none."""
    place = find_place()
    if dist.is_initialized():
        return [Place(dist.get_rank(), dist.get_world_size(), place.local_rank, place.local_world)]
    if place.address:
        return [place]
    task = find_slurm_task()
    return slurm.places_of(task, settings, kind) if task else []


def own_places(settings: ParallelSettings, kind: str) -> list[Place]:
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
    """Return `parallel.processes`, where `auto` is every accelerator, or else the fewest that the layout needs."""
    if settings.processes != "auto":
        return settings.processes
    every_device = settings.shard == "auto" and kind in ("cuda", "npu")
    return max(devices.count(kind) if every_device else 1, settings.fewest)
