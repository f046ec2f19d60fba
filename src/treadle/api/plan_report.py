"""`treadle plan`: the layout and the settings that fit a cluster, and where each rank's memory then goes."""

from typing import Any

import torch

from treadle.api.plan_workload import workload_of
from treadle.parallel import devices
from treadle.parallel.devices import USABLE
from treadle.parallel.launch.places import count_processes
from treadle.parallel.mesh import MeshSizes
from treadle.planning.layout_search import SEARCHED_AXES, layout_notes, search_layouts
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError

MB = 2**20


def plan_recipe(
    recipe: Recipe, *, device: str | None = None, memory: float | None = None, data: bool = True
) -> dict[str, Any]:
    """Return what `treadle plan --json` prints. By default the devices are this machine's."""
    kind, processes, available = _cluster(recipe, device, memory)
    workload, lengths_note = workload_of(recipe, kind, available, data)
    recipe_sizes = MeshSizes.of(recipe.parallel, processes)
    estimator, plan = search_layouts(workload, recipe_sizes)
    assert plan.peak
    sizes = estimator.sizes
    changed_axes = [axis for axis in SEARCHED_AXES if getattr(sizes, axis) != getattr(recipe_sizes, axis)]
    peak_at = plan.peak.moment
    if sizes.pipeline > 1:
        peak_at += f", on stage {plan.peak.stage + 1}"
    return {
        "peak_memory_mb": round(plan.peak.total / MB, 1),
        "available_mb": round(available / MB, 1),
        "fits": plan.fits,
        "parallel": {
            "processes": processes,
            **vars(sizes),
            "reshard_after_forward": plan.fsdp_policy.reshard,
            "reduce_every": "pack" if plan.fsdp_policy.reduce_each_pack else "step",
        },
        "micro_tokens": plan.micro_tokens,
        "recompute": plan.recompute,
        "overrides": [f"parallel.{axis}={getattr(sizes, axis)}" for axis in changed_axes],
        "device": kind,
        "precision": next(name for name, dtype in devices.DTYPES.items() if dtype == workload.dtype),
        "peak_at": peak_at,
        "memory_mb": {name: round(size / MB, 1) for name, size in plan.peak.parts.items()},
        "notes": [lengths_note, *layout_notes(estimator, plan, recipe_sizes)],
    }


def _cluster(recipe: Recipe, device: str | None, memory: float | None) -> tuple[str, int, float]:
    """Return the kind of device, the number of ranks, and the bytes that each rank may plan with."""
    if device is not None and device not in USABLE:
        raise InputError(f"--device: {device} is not one of {', '.join(USABLE)}")
    if memory is not None and not 0 < memory < 1e6:
        raise InputError(f"--memory: {memory:g} is not the size of a device in GB, such as 80")
    kind = device or recipe.train.device
    local_kind = devices.kind_of("auto")
    if kind == "auto":
        kind = "cuda" if memory and local_kind == "cpu" else local_kind
    on_host = kind in ("cpu", "mps")
    if not memory and kind != local_kind and not on_host:
        raise InputError(f"This machine has no {kind} device, so give the memory of one: --memory 80")
    processes = count_processes(recipe.parallel, kind if kind == local_kind else "cpu")
    if not memory:
        return kind, processes, devices.memory(torch.device(kind), processes)
    return kind, processes, USABLE[kind] * memory * 2**30 / (processes if on_host else 1)
