"""The host's memory that a run on accelerators needs on each machine."""

import math
from dataclasses import dataclass, field

from treadle.parallel.activation_offload import BLOCK
from treadle.parallel.devices import USABLE
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_trace import Trace
from treadle.planning.options import Option
from treadle.planning.route_memory import routes_on_host
from treadle.planning.stages import Stage

PROCESS_BYTES = 3 * 2**30  # an assumption for one rank: Python, torch, the driver's libraries, and the next packs


@dataclass(frozen=True)
class HostMemory:
    """The bytes on the fullest machine."""

    parts: dict[str, float] = field(default_factory=dict)
    # The total with a whole copy of a checkpoint, if there is no room for that. Training then waits for each save.
    with_whole_checkpoint: float | None = None

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def host_memory(estimator: MemoryEstimator, option: Option) -> HostMemory:
    """Return what the fullest machine holds. It is empty unless the ranks have accelerators."""
    if not estimator.workload.on_accelerator:
        return HostMemory()
    roomy = HostMemory(_machine_parts(estimator, option, whole_checkpoint=True))
    if roomy.total <= estimator.workload.cluster.host_memory or "checkpoint" not in roomy.parts:
        return roomy
    return HostMemory(_machine_parts(estimator, option, whole_checkpoint=False), roomy.total)


def machine_gib(needed: float) -> int:
    """Return the GiB of the smallest machine of which a run may use `needed` bytes."""
    return math.ceil(needed / USABLE["cpu"] / 2**30)


def _machine_parts(estimator: MemoryEstimator, option: Option, whole_checkpoint: bool) -> dict[str, float]:
    workload = estimator.workload
    by_stage = [_rank_parts(estimator, stage, option, whole_checkpoint) for stage in estimator.stages]
    fullest = max(by_stage, key=lambda parts: sum(parts.values()))
    ranks = min(workload.cluster.ranks_per_machine, estimator.sizes.processes)
    parts = {name: ranks * size for name, size in fullest.items() if size}
    if estimator.rollout_sampler and workload.recipe.sampler.device == "cpu":
        parts["sampler"] = estimator.rollout_sampler.total
    return parts


def offloaded_per_token(estimator: MemoryEstimator, option: Option, traced: bool = True) -> float:
    """Return the bytes that a rank copies to its host for each token of a pack. Unless `traced`, it is a low bound."""
    if not option.offload_activations:
        return 0
    tokens = estimator.workload.rank_load(estimator.sizes, option.micro_tokens).tokens
    trace_of = estimator.fake_model.trace if traced else estimator.fake_model.lower_bound
    trace = trace_of(tokens, option.recompute)
    return max(sum(_saved_tensors(stage, trace)) for stage in estimator.stages) / tokens


def _rank_parts(estimator: MemoryEstimator, stage: Stage, option: Option, whole_checkpoint: bool) -> dict[str, float]:
    workload = estimator.workload
    parts: dict[str, float] = {"processes": PROCESS_BYTES}
    parts["routes"] = routes_on_host(workload, workload.rank_load(estimator.sizes, option.micro_tokens))
    state = sum(unit.state_bytes for unit in stage.units)
    if workload.recipe.parallel.offload:
        shards = {weight: _pinned(weight.shard_count * weight.element_bytes) for weight in stage.weights}
        parts["weights"] = sum(shards[weight] for weight in stage.weights)
        parts["gradients"] = sum(shards[weight] for weight in stage.weights if weight.trained)
        parts["optimizer state"] = state
        if workload.reference:
            copies = (
                weight.shard_count * min(weight.element_bytes, workload.dtype.itemsize) for weight in stage.weights
            )
            parts["reference model"] = workload.reference_bytes_ratio * sum(map(_pinned, copies))
    elif workload.trains:  # a save copies all that training changes to the host, at once or a tensor at a time
        tensors = (weight.shard_count * weight.element_bytes for weight in stage.weights if weight.trained)
        parts["checkpoint"] = stage.gradient_bytes + state if whole_checkpoint else max(tensors, default=0)
    if option.offload_activations:
        load = workload.rank_load(estimator.sizes, option.micro_tokens)
        trace = estimator.fake_model.trace(load.tokens, option.recompute)
        packs_in_flight = min(stage.later_stages + 1, load.packs)
        pinned = (_in_blocks(size, varies=workload.rows.deviation > 0) for size in _saved_tensors(stage, trace))
        parts["activations"] = packs_in_flight * sum(pinned)
    return parts


def _saved_tensors(stage: Stage, trace: Trace) -> list[float]:
    return [size for phase in stage.layers for size in trace.forward[phase].offloadable]


def _in_blocks(size: float, varies: bool) -> float:
    """Return the pinned bytes of an offloaded tensor. If its size varies, a last block of each smaller size adds up."""
    if varies:
        return size // BLOCK * BLOCK + 2 * min(BLOCK, _pinned(size))
    return size // BLOCK * BLOCK + _pinned(size % BLOCK)


def _pinned(size: float) -> float:
    """Return the bytes that torch's allocator of pinned memory takes for a tensor: the next power of two."""
    return 2 ** math.ceil(math.log2(size)) if size >= 1 else 0
