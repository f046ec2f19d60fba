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


def own_places(settings: ParallelSettings, kind: str, sampler_device: str | None = None) -> list[Place]:
    """Return the ranks that treadle starts on this machine. They leave out the sampler's device, if they can."""
    reserved = sampler_index(sampler_device, kind)
    processes = count_processes(settings, kind, reserved)
    MeshSizes.of(settings, processes)
    # On Ascend a given number is trusted, because counting can fail there.
    if kind in ("cuda", "mps") and processes > (found := devices.count(kind)):
        raise InputError(
            f"parallel.processes: the layout needs {processes} {kind} devices, and there are {found}. "
            "Lower the sizes in parallel, or leave them at their defaults."
        )
    indices = list(range(processes))  # a rank's local rank is also the index of its device
    if reserved in indices and processes < devices.count(kind):
        indices = [index for index in range(processes + 1) if index != reserved]
    return [Place(rank, processes, index, processes) for rank, index in enumerate(indices)]


def count_processes(settings: ParallelSettings, kind: str, reserved: int | None = None) -> int:
    """Return `parallel.processes`, where `auto` is every accelerator, or else the fewest that the layout needs.

    `reserved` is the index of a device that `auto` leaves to a sampler.
    """
    if settings.processes != "auto":
        return settings.processes
    every_device = settings.shard == "auto" and kind in ("cuda", "npu")
    count = devices.count(kind) if every_device else 1
    if reserved is not None and reserved < count:
        count = (count - 1) // settings.fewest * settings.fewest
    return max(count, settings.fewest)


def sampler_index(sampler_device: str | None, kind: str) -> int | None:
    """Return the index of the accelerator that `sampler.device` asks for, unless it is rank 0's or of another kind."""
    sampler_kind, _, index = (sampler_device or "").partition(":")
    if sampler_kind != kind:
        return None
    return int(index or 0) or None
