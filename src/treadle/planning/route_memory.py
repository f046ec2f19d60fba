"""The memory that routing replay takes in the trainer. The sampler's routes are part of its KV cache."""

from treadle.parallel.mesh import MeshSizes
from treadle.planning.workload import RankLoad, Workload

BASE64 = 4 / 3  # the replay buffer holds its routes as text


def routes_on_host(workload: Workload, load: RankLoad) -> float:
    """Return the bytes of routes in a rank's host memory: of the step, its own packs, later batches and the buffer.

    A rank still has the last step while it receives the next. Only rank 0 has the batches that are sampled ahead.
    """
    layout = workload.traits.routes
    sampling = workload.recipe.objective.sampling
    if not layout or not sampling:
        return 0
    batches = 2 + sampling.max_staleness
    buffered = BASE64 * sampling.replay_buffer_size * sampling.num_generations * workload.rows.mean
    return layout.token_bytes * (batches * workload.step_tokens + load.total_tokens + buffered)


def routes_on_device(workload: Workload, sizes: MeshSizes, load: RankLoad) -> float:
    """Return the bytes of routes on a rank's device. An accelerator has only those of the packs in progress."""
    layout = workload.traits.routes
    if not layout or not workload.on_accelerator:
        return routes_on_host(workload, load)
    return layout.token_bytes * load.tokens / sizes.sequence * min(sizes.pipeline, load.packs)
