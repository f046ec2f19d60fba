"""Choosing the `auto` settings: the fastest option that fits in the devices' memory and the hosts'."""

import math
from dataclasses import dataclass, field, replace

from treadle.parallel.mesh import MeshSizes
from treadle.planning.host_memory import HostMemory, host_memory, machine_gib, offloaded_per_token
from treadle.planning.memory_estimate import INTERPRETER_BYTES, MemoryEstimator, Peak
from treadle.planning.options import Option, options_of
from treadle.planning.sampler_memory import MAX_EVALUATION_SLOTS, rollout_slots
from treadle.planning.sampler_plan import SamplerPlan, sampler_plan
from treadle.planning.time_estimate import StepTime, TimeEstimator
from treadle.planning.workload import Workload

# Offloading ties up the host and shares PCIe with others, so it must be this much faster to be chosen without need.
OFFLOAD_MARGIN = 1.05
GIB = 2**30


@dataclass(frozen=True)
class MemoryPlan:
    """The option that was chosen, with the memory and the time that it is estimated to need."""

    option: Option
    available: float  # bytes of a rank's device
    host_available: float  # bytes of a machine
    peak: Peak | None = None  # of a training step. None for a run so small that no estimate is needed
    host: HostMemory = field(default_factory=HostMemory)
    sampler: SamplerPlan | None = None
    time: StepTime | None = None  # only on accelerators

    @property
    def fits_device(self) -> bool:
        return not self.peak or self.peak.total <= self.available

    @property
    def fits_host(self) -> bool:
        return self.host.total <= self.host_available

    @property
    def fits(self) -> bool:
        return self.fits_device and self.fits_host and (not self.sampler or self.sampler.fits)

    @property
    def sampler_slots(self) -> int:
        """The most completions that evaluation's sampler may have in progress at once."""
        return self.sampler.size.slots if self.sampler else MAX_EVALUATION_SLOTS

    def check_sampler(self) -> None:
        """Refuse a sampler that cannot fit on its device."""
        if self.sampler:
            self.sampler.check()

    def slow_saves(self) -> str | None:
        """Return why training waits for each save, or None if checkpoints are written in the background."""
        needed = self.host.with_whole_checkpoint
        if needed is None or not self.fits_host:
            return None
        return (
            "the host has no room for a copy of a checkpoint, so training waits while each is written a tensor at a "
            f"time; saving in the background takes {needed / GIB:.1f} usable GiB, as in a machine with "
            f"{machine_gib(needed)} GiB"
        )

    def describe(self, sharded: bool) -> str:
        option = self.option
        parts = [f"packs of up to {option.micro_tokens:,} tokens", f"recompute {option.recompute}"]
        if sharded:
            parts.append(f"reshard_after_forward {str(option.fsdp_policy.reshard).lower()}")
            parts.append(f"reduce_every {'pack' if option.fsdp_policy.reduce_each_pack else 'step'}")
        if option.offload_activations:
            parts.append("offload_activations true")
        needed = f"about {self.peak.total / GIB:.1f}" if self.peak else "a small part"
        memory = f"{needed} of {self.available / GIB:.1f} GiB"
        if self.host.parts:
            memory += f", and {self.host.total / GIB:.1f} of the host's {self.host_available / GIB:.1f}"
        if self.sampler and not self.sampler.fits:
            memory += f", but {self.sampler.peak.total / GIB:.1f} while sampling"
        warning = "" if self.fits else ", so it may run out; `treadle plan` shows where it goes"
        return f"{', '.join(parts)}; {memory}{warning}"


def plan(workload: Workload, sizes: MeshSizes) -> MemoryPlan:
    """Return the settings for a run. A tiny run skips the estimate, which would take longer than its training."""
    roomiest = next(options_of(workload, sizes))
    tokens = workload.rank_load(sizes, roomiest.micro_tokens).tokens
    heads = sum(call.heads for call in workload.traits.calls)
    weights = sum(source.size for source in (workload.model, workload.other) if source)
    # Far more than any model takes: 4 bytes for each weight and token, and all of attention's scores.
    ceiling = INTERPRETER_BYTES + 4 * weights * (tokens + 16) + 16 * heads * tokens**2
    if workload.recipe.objective.sampling:
        ceiling += 2 * rollout_slots(workload) * workload.traits.slot_bytes(workload.rows.longest, workload.dtype)
    if weights > 0 and ceiling < workload.memory / 2:
        return MemoryPlan(roomiest, workload.memory, workload.cluster.host_memory)
    return fastest_fit(MemoryEstimator(workload, sizes))


def fastest_fit(estimator: MemoryEstimator) -> MemoryPlan:
    """Return the fastest plan that fits in memory, or the smallest plan if none fits."""
    if estimator.workload.on_accelerator:
        option = quickest_option(estimator)
    else:
        options = options_of(estimator.workload, estimator.sizes)
        option = next((option for option in options if _fits(estimator, option)), None)
    return plan_of(estimator, option) if option else smallest_plan(estimator)


def smallest_plan(estimator: MemoryEstimator) -> MemoryPlan:
    """Return the plan that needs least of the device. `auto` offloads only if that helps, and the host has room."""
    options = list(options_of(estimator.workload, estimator.sizes))
    leanest = plan_of(estimator, options[-1])
    unoffloaded = replace(leanest.option, offload_activations=False)
    if unoffloaded not in options:
        return leanest
    helps = estimator.peak(leanest.option).total < estimator.peak(unoffloaded).total
    return leanest if helps and leanest.fits_host else plan_of(estimator, unoffloaded)


def plan_of(estimator: MemoryEstimator, option: Option) -> MemoryPlan:
    """Return the estimates for one option, whether it fits or not."""
    workload = estimator.workload
    peak = estimator.peak(option)
    time = None
    if workload.on_accelerator:
        timer = TimeEstimator(workload, estimator.shape, estimator.sizes)
        time = timer.step_time(option, offloaded_per_token(estimator, option))
    return MemoryPlan(
        option=option,
        available=workload.memory,
        host_available=workload.cluster.host_memory,
        peak=peak,
        host=host_memory(estimator, option),
        sampler=sampler_plan(estimator, peak),
        time=time,
    )


def quickest_option(estimator: MemoryEstimator, limit: float = math.inf) -> Option | None:
    """Return the option with the least estimated time among those that fit and take under `limit` seconds a step."""
    workload = estimator.workload
    timer = TimeEstimator(workload, estimator.shape, estimator.sizes)

    def cost(option: Option, offloaded: float = 0) -> float:
        margin = OFFLOAD_MARGIN if option.offload_activations else 1
        return margin * timer.step_time(option, offloaded).training_seconds

    best = None
    best_cost = limit
    # Only a trace tells what an option offloads. Without that, its cost is a lower bound.
    for option in sorted(options_of(workload, estimator.sizes), key=cost):
        if cost(option) >= best_cost:
            break
        if cost(option, offloaded_per_token(estimator, option, traced=False)) >= best_cost:
            continue
        if not _fits(estimator, option):
            continue
        full_cost = cost(option, offloaded_per_token(estimator, option))
        if full_cost < best_cost:
            best = option
            best_cost = full_cost
    return best


def _fits(estimator: MemoryEstimator, option: Option) -> bool:
    """Return whether a training step fits in the device's memory and in the host's."""
    workload = estimator.workload
    # Each new pack size costs a trace, so first see whether the bound is too much.
    if any(estimator.peak(option, traced).total > workload.memory for traced in (False, True)):
        return False
    if not option.offload_activations:  # no other setting changes what the host holds
        return True
    return host_memory(estimator, option).total <= workload.cluster.host_memory
