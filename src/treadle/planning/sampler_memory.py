"""The memory of a built-in sampler: a copy of the model in the compute dtype, a KV cache and any recurrent state."""

from dataclasses import dataclass

from treadle.parallel.mesh import MeshSizes
from treadle.planning.model_shape import ModelShape
from treadle.planning.workload import Workload
from treadle.sampling.engine.cache.automatic import automatic_size
from treadle.sampling.engine.cache.budget import whole_pages

MAX_EVALUATION_SLOTS = 64  # completions in progress at once


@dataclass(frozen=True)
class SamplerSize:
    """The bytes that a sampler holds on its device."""

    weights: float
    kv_cache: float  # with a hybrid's recurrent states
    slots: int

    @property
    def total(self) -> float:
        return self.weights + self.kv_cache


def rollout_slots(workload: Workload) -> int:
    """Return how many of the longest rollouts the cache has room for."""
    rows = workload.recipe.sampler.rows
    if rows != "auto":
        return rows
    return min(workload.bundles, workload.traits.slots_in(workload.memory, workload.rows.longest, workload.dtype))


def rollouts_at_once(workload: Workload) -> int:
    """Return how many rollouts are in progress at once, with average prompts and the longest completions."""
    slots = rollout_slots(workload)
    sampling = workload.recipe.objective.sampling
    if not sampling or workload.recipe.sampler.rows != "auto":
        return slots
    rows = workload.rows
    most, _ = automatic_size(workload.traits, workload.memory, rows.longest, workload.dtype, workload.bundles)
    prompt = max(0, rows.mean - sampling.max_completion_length)
    own_tokens = rows.mean - prompt + prompt / sampling.num_generations  # a group's prompt is stored once
    return min(most, int(slots * rows.longest / own_tokens))


def rollout_sampler(workload: Workload, shape: ModelShape, sizes: MeshSizes) -> SamplerSize | None:
    """Return the size of the sampler that lasts as long as an RL run, or None if treadle holds none."""
    recipe = workload.recipe
    if not recipe.objective.sampling or recipe.sampler.url:
        return None
    slots = rollout_slots(workload)
    slot_bytes = _slot_bytes(workload, workload.rows.longest, recipe.objective.sampling.num_generations)
    return SamplerSize(_weights(workload, shape, sizes), slots * slot_bytes, slots)


def evaluation_sampler(workload: Workload, shape: ModelShape, sizes: MeshSizes, room: float) -> SamplerSize | None:
    """Return the size of `eval.generate`'s sampler, with as many slots as fit in `room` bytes and at least one."""
    settings = workload.recipe.eval
    if not settings.generate:
        return None
    length = workload.rows.longest + settings.max_tokens
    weights = _weights(workload, shape, sizes)
    slot_bytes = _slot_bytes(workload, length, generations=1)
    slots = min(
        settings.rows or MAX_EVALUATION_SLOTS,
        MAX_EVALUATION_SLOTS,
        workload.traits.slots_in(workload.memory, length, workload.dtype),
        max(1, int((room - weights) / max(1, slot_bytes))),
    )
    return SamplerSize(weights, slots * slot_bytes, slots)


def _slot_bytes(workload: Workload, length: int, generations: int) -> float:
    """Return a slot's bytes in whole pages, with a snapshot of its recurrent state and its share of a prefill's."""
    traits = workload.traits
    return traits.slot_bytes(whole_pages(length), workload.dtype) + traits.recurrent_bytes * (1 + 1 / generations)


def _weights(workload: Workload, shape: ModelShape, sizes: MeshSizes) -> float:
    """Return the bytes of its own weights. It borrows the trainer's frozen ones, if those are whole on its device."""
    recipe = workload.recipe
    unsharded = sizes.processes == sizes.replicate
    offloaded = recipe.parallel.offload and workload.device.type != "cpu"
    if recipe.sampler.backend == "builtin" and unsharded and not offloaded:
        return workload.dtype.itemsize * sum(group.trained_count for group in shape.groups)
    return sum(group.gathered_bytes for group in shape.groups)
