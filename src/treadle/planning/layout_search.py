"""`plan`: the layout and the settings that fit a cluster, and where each rank's memory then goes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from treadle.api.plan_workload import workload_of
from treadle.parallel import devices
from treadle.parallel.devices import USABLE
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_plan import MemoryPlan, fastest_fit
from treadle.planning.workload import Workload
from treadle.recipe.settings import Recipe
from treadle.runtime.errors import InputError
from treadle.training.start import count_processes

STEPS = (1, 2, 4, 8)  # the kinds of parallelism that send activations should stay within one machine
FREE = ("expert", "sequence", "tensor", "pipeline")  # the sizes that may be chosen, cheapest first
TRIED = 8  # layouts

MB = 2**20


def plan_recipe(
    recipe: Recipe, *, device: str | None = None, memory: float | None = None, data: bool = True
) -> dict[str, Any]:
    """What `treadle plan --json` prints. By default the devices are this machine's."""
    kind, processes, available = _cluster(recipe, device, memory)
    work, lengths = workload_of(recipe, kind, available, data)
    own = MeshSizes.of(recipe.parallel, processes)
    footprint, chosen = _search(work, own)
    assert chosen.peak
    sizes = footprint.sizes
    fsdp_policy = chosen.fsdp_policy
    notes = [lengths, *_notes(work, own, footprint, chosen)]
    return {
        "peak_memory_mb": round(chosen.peak.total / MB, 1),
        "available_mb": round(available / MB, 1),
        "fits": chosen.fits,
        "parallel": {
            "processes": processes,
            **vars(sizes),
            "reshard_after_forward": fsdp_policy.reshard,
            "reduce_every": "pack" if fsdp_policy.reduce_each_pack else "step",
        },
        "micro_tokens": chosen.micro_tokens,
        "recompute": chosen.recompute,
        "overrides": [f"parallel.{key}={size}" for key in FREE if (size := getattr(sizes, key)) != getattr(own, key)],
        "device": kind,
        "precision": next(name for name, dtype in devices.DTYPES.items() if dtype == work.dtype),
        "peak_at": chosen.peak.moment + (f", on stage {chosen.peak.stage + 1}" if sizes.pipeline > 1 else ""),
        "memory_mb": {name: round(size / MB, 1) for name, size in chosen.peak.parts.items()},
        "notes": notes,
    }


def _cluster(recipe: Recipe, device: str | None, memory: float | None) -> tuple[str, int, float]:
    """The kind of device, the number of ranks, and the bytes that each may plan with."""
    if device is not None and device not in USABLE:
        raise InputError(f"--device: {device} is not one of {', '.join(USABLE)}")
    if memory is not None and not 0 < memory < 1e6:
        raise InputError(f"--memory: {memory:g} is not the size of a device in GB, such as 80")
    kind = device or recipe.train.device
    here = devices.kind_of("auto")
    if kind == "auto":
        kind = "cuda" if memory and here == "cpu" else here
    on_host = kind in ("cpu", "mps")
    if not memory and kind != here and not on_host:
        raise InputError(f"This machine has no {kind} device, so give the memory of one: --memory 80")
    processes = count_processes(recipe.parallel, kind if kind == here else "cpu")
    if not memory:
        return kind, processes, devices.memory(torch.device(kind), processes)
    return kind, processes, USABLE[kind] * memory * 2**30 / (processes if on_host else 1)


def _search(work: Workload, own: MeshSizes) -> tuple[MemoryEstimator, MemoryPlan]:
    """The first layout that fits, or else the leanest of those tried."""
    found = []
    for sizes in _layouts(work, own):
        footprint = MemoryEstimator(work, sizes)
        found.append((footprint, chosen := fastest_fit(footprint)))
        if chosen.fits:
            return footprint, chosen
        if footprint.resident and footprint.least() > work.memory * own.processes:
            break
    return min(found, key=lambda pair: pair[1].peak.total if pair[1].peak else math.inf)


def _layouts(work: Workload, own: MeshSizes) -> Iterator[MeshSizes]:
    """Those that leave no rank without samples come first, and among them the ones nearest the recipe's own."""
    settings = work.recipe.parallel
    model = work.model.skeleton()
    possible = []
    check_fit(model, work.traits, own)
    choices = [[getattr(own, key)] if key in settings.model_fields_set else STEPS for key in FREE]
    for values in itertools.product(*choices):
        with contextlib.suppress(InputError):  # the sizes must multiply to the number of ranks
            possible.append(
                MeshSizes.of(settings.model_copy(update=dict(zip(FREE, values, strict=True))), own.processes)
            )

    @functools.cache
    def allowed(sizes: MeshSizes) -> bool:
        try:
            check_fit(model, work.traits, sizes)
        except InputError:
            return False
        return True

    def usable(sizes: MeshSizes) -> bool:
        """Each size alone first, which rules out most layouts for the price of a few."""
        return all(allowed(MeshSizes(**{key: getattr(sizes, key)})) for key in FREE) and allowed(sizes)

    def distance(sizes: MeshSizes) -> tuple[int, ...]:
        expert, *others = (getattr(sizes, key) // getattr(own, key) for key in FREE)
        return _idle(work, sizes), sum(size > 1 for size in others), *reversed(others), expert > 1, -expert

    # The experts are dealt out as widely as they can be, or not at all: no size between is tried.
    ranked = sorted(possible, key=distance)
    alike = itertools.groupby(ranked, key=lambda sizes: distance(sizes)[:-1])
    yield from itertools.islice(filter(None, (next(filter(usable, group), None) for _, group in alike)), TRIED)
    # The last hope is the one that splits each sample most.
    yield next(filter(usable, sorted(ranked, key=lambda sizes: (sizes.shard, -sizes.expert, sizes.pipeline))))


def _idle(work: Workload, sizes: MeshSizes) -> int:
    """The ranks that get no sample in a step."""
    takers = sizes.replicate * sizes.shard
    return max(0, takers - work.bundles) * sizes.processes // takers


def _notes(work: Workload, own: MeshSizes, footprint: MemoryEstimator, chosen: MemoryPlan) -> Iterator[str]:
    if footprint.dummy.untraced:
        yield f"activations are only roughly known, since the model needs real values ({footprint.dummy.untraced})"
    if idle := _idle(work, own):
        yield f"in the recipe's own layout, {idle} ranks would get no sample; a larger batch would give them work"
    if work.recipe.parallel.offload and not footprint.resident:
        held = footprint.least() / own.processes
        yield f"each rank also keeps about {held / 2**30:.1f} GiB in the host's memory"
    if not chosen.fits:
        yield f"it does not fit: {', or '.join(_remedies(work, chosen))}"


def _remedies(work: Workload, chosen: MemoryPlan) -> Iterator[str]:
    assert chosen.peak
    recipe = work.recipe
    parts = chosen.peak.parts
    if parts.get("activations", 0) > (chosen.peak.total - chosen.available) / 2:
        if chosen.recompute != "full":
            yield "set train.recompute=full"
        yield "lower batch.micro_tokens" if chosen.micro_tokens > work.rows.longest else "lower data.max_length"
        if work.device.type == "cuda" and not recipe.parallel.offload_activations:
            yield "set parallel.offload_activations=true"
    if "sampler" in parts and recipe.objective.sampling:
        yield "give the sampler a device of its own with sampler.device"
    if not recipe.lora:
        yield "use lora={}" + (" or optimizer.bits=8" if recipe.optimizer.bits == 32 else "")
    elif not recipe.quantised:
        yield "set lora.quantize=nf4"
    if work.device.type == "cuda" and not recipe.parallel.offload:
        yield "set parallel.offload=true"
    yield "raise parallel.processes" if work.device.type == "cuda" else "use a machine with more memory"
