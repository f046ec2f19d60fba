"""The search for a parallel layout that fits in memory, and the advice that goes with its result."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator

from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_plan import MemoryPlan, fastest_fit
from treadle.planning.workload import Workload
from treadle.recipe.sections.hardware import ParallelSettings
from treadle.runtime.errors import InputError

SEARCHED_AXES = ("expert", "sequence", "tensor", "pipeline")  # cheapest first
AXIS_SIZES = (1, 2, 4, 8)  # the kinds of parallelism that send activations should stay within one machine
MAX_CANDIDATES = 8


def search_layouts(workload: Workload, recipe_sizes: MeshSizes) -> tuple[MemoryEstimator, MemoryPlan]:
    """Return the first layout that fits, or the smallest of those tried if none does."""
    tried = []
    for sizes in _candidates(workload, recipe_sizes):
        estimator = MemoryEstimator(workload, sizes)
        plan = fastest_fit(estimator)
        if plan.fits:
            return estimator, plan
        tried.append((estimator, plan))
        if estimator.shards_on_device and estimator.model_state_bytes() > workload.memory * recipe_sizes.processes:
            break  # no layout can fit
    return min(tried, key=lambda pair: pair[1].peak.total if pair[1].peak else math.inf)


def _candidates(workload: Workload, recipe_sizes: MeshSizes) -> Iterator[MeshSizes]:
    """Yield the layouts to try: first those that leave no rank idle, and among them those nearest the recipe's."""
    model = workload.model.architecture
    check_fit(model, workload.traits, recipe_sizes)

    @functools.cache
    def fits_model(sizes: MeshSizes) -> bool:
        try:
            check_fit(model, workload.traits, sizes)
        except InputError:
            return False
        return True

    def usable(sizes: MeshSizes) -> bool:
        # Checking each axis alone first rules out most layouts for the price of a few.
        single_axes = (MeshSizes(**{axis: getattr(sizes, axis)}) for axis in SEARCHED_AXES)
        return all(map(fits_model, single_axes)) and fits_model(sizes)

    def distance(sizes: MeshSizes) -> tuple[int, ...]:
        expert, *others = (getattr(sizes, axis) // getattr(recipe_sizes, axis) for axis in SEARCHED_AXES)
        axes_added = sum(factor > 1 for factor in others)
        return _idle_ranks(workload, sizes), axes_added, *reversed(others), expert > 1, -expert

    # Each group differs only in its expert-parallel size, and only its widest usable member is tried.
    ranked = sorted(_all_layouts(workload.recipe.parallel, recipe_sizes.processes), key=distance)
    groups = itertools.groupby(ranked, key=lambda sizes: distance(sizes)[:-1])
    widest = (next(filter(usable, group), None) for _, group in groups)
    yield from itertools.islice(filter(None, widest), MAX_CANDIDATES)
    # The last resort is the layout that splits each sample most.
    yield next(filter(usable, sorted(ranked, key=lambda sizes: (sizes.shard, -sizes.expert, sizes.pipeline))))


def _all_layouts(settings: ParallelSettings, processes: int) -> list[MeshSizes]:
    """Return the layouts of this many ranks that keep the sizes which the recipe sets."""
    choices = [[getattr(settings, axis)] if axis in settings.model_fields_set else AXIS_SIZES for axis in SEARCHED_AXES]
    layouts = []
    for values in itertools.product(*choices):
        changed = settings.model_copy(update=dict(zip(SEARCHED_AXES, values, strict=True)))
        with contextlib.suppress(InputError):  # the sizes must multiply to the number of ranks
            layouts.append(MeshSizes.of(changed, processes))
    return layouts


def _idle_ranks(workload: Workload, sizes: MeshSizes) -> int:
    """Return the number of ranks that get no sample in a step."""
    data_parallel = sizes.replicate * sizes.shard
    return max(0, data_parallel - workload.bundles) * sizes.processes // data_parallel


def layout_notes(estimator: MemoryEstimator, plan: MemoryPlan, recipe_sizes: MeshSizes) -> Iterator[str]:
    """Yield the caveats of the estimate, and what to change if the plan does not fit."""
    workload = estimator.workload
    if error := estimator.fake_model.trace_error:
        yield f"activations are only roughly known, since the model needs real values ({error})"
    if idle := _idle_ranks(workload, recipe_sizes):
        yield f"in the recipe's own layout, {idle} ranks would get no sample; a larger batch would give them work"
    if not estimator.shards_on_device:
        offloaded = estimator.model_state_bytes() / recipe_sizes.processes
        yield f"each rank also keeps about {offloaded / 2**30:.1f} GiB in the host's memory"
    if not plan.fits:
        yield f"it does not fit: {', or '.join(_remedies(workload, plan))}"


def _remedies(workload: Workload, plan: MemoryPlan) -> Iterator[str]:
    assert plan.peak
    recipe = workload.recipe
    on_gpu = workload.device.type == "cuda"
    excess = plan.peak.total - plan.available
    if plan.peak.parts.get("activations", 0) > excess / 2:
        if plan.recompute != "full":
            yield "set train.recompute=full"
        yield "lower batch.micro_tokens" if plan.micro_tokens > workload.rows.longest else "lower data.max_length"
        if on_gpu and not recipe.parallel.offload_activations:
            yield "set parallel.offload_activations=true"
    if "sampler" in plan.peak.parts and recipe.objective.sampling:
        yield "give the sampler a device of its own with sampler.device"
    if not recipe.lora:
        yield "use lora={} or optimizer.bits=8" if recipe.optimizer.bits == 32 else "use lora={}"
    elif not recipe.quantised:
        yield "set lora.quantize=nf4"
    if on_gpu and not recipe.parallel.offload:
        yield "set parallel.offload=true"
    yield "raise parallel.processes" if on_gpu else "use a machine with more memory"
