"""The search for a parallel layout: on accelerators the fastest that fits in memory, and on a CPU the first."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_plan import MemoryPlan, fastest_fit, plan_of, quickest_option
from treadle.planning.options import Option, options_of
from treadle.planning.time_estimate import TimeEstimator
from treadle.planning.workload import Workload
from treadle.runtime.errors import InputError

SPLITTING_AXES = ("expert", "sequence", "tensor", "pipeline")  # cheapest first
SEARCHED_AXES = (*SPLITTING_AXES, "replicate")
AXIS_SIZES = (1, 2, 4, 8)  # the kinds of parallelism that send activations should stay within one machine
MAX_CANDIDATES = 8  # layouts that are traced in search of one that fits, beside the recipe's own and the last resort
MAX_CHALLENGERS = 2  # and in search of a faster one, once one fits
# Times are rough, so a layout must be this much faster than the recipe's own to replace it.
WORTH_CHANGING = 1.1

LayoutTest = Callable[[MeshSizes], bool]


@dataclass(frozen=True)
class PlannedLayout:
    """A layout's estimator, with the fastest plan that it found."""

    estimator: MemoryEstimator
    plan: MemoryPlan

    @classmethod
    def of(cls, workload: Workload, sizes: MeshSizes) -> Self:
        estimator = MemoryEstimator(workload, sizes)
        return cls(estimator, fastest_fit(estimator))

    @property
    def trains(self) -> bool:
        """Whether its training steps fit. No layout shrinks a sampler."""
        return self.plan.fits_device and self.plan.fits_host

    @property
    def seconds(self) -> float:
        """The time of a step's training, which is infinite if it does not fit."""
        return self.plan.time.training_seconds if self.trains and self.plan.time else math.inf


def search_layouts(workload: Workload, recipe_sizes: MeshSizes) -> tuple[PlannedLayout, PlannedLayout]:
    """Return the recipe's own layout and the best. If none fits, the best is the smallest of those tried."""
    check_fit(workload.model.architecture, workload.traits, recipe_sizes, workload.model.packed)
    own = PlannedLayout.of(workload, recipe_sizes)
    estimator = own.estimator
    if estimator.shards_on_device and estimator.shape.model_state_bytes > workload.memory * recipe_sizes.processes:
        return own, own  # no layout can fit

    tried = {recipe_sizes: own}

    def planned(sizes: MeshSizes) -> PlannedLayout:
        if sizes not in tried:
            tried[sizes] = PlannedLayout.of(workload, sizes)
        return tried[sizes]

    suits_model = functools.cache(functools.partial(_suits_model, workload))
    layouts = _likely_layouts(workload, recipe_sizes, suits_model)
    if workload.on_accelerator:
        best = _fastest(own, layouts, suits_model, planned)
    else:
        candidates = _widest_experts(filter(suits_model, layouts), workload, recipe_sizes)
        nearest = map(planned, itertools.islice(candidates, MAX_CANDIDATES))
        best = next((layout for layout in nearest if layout.trains), own)
    if best.trains:
        return own, best
    # The last resort is the layout that splits each sample most.
    layouts.sort(key=lambda sizes: (sizes.replicate, sizes.shard, -sizes.expert, sizes.pipeline))
    planned(next(filter(suits_model, layouts)))
    return own, min(tried.values(), key=lambda layout: (not layout.trains, layout.plan.peak and layout.plan.peak.total))


def idle_ranks(workload: Workload, sizes: MeshSizes) -> int:
    """Return the number of ranks that get no sample in a step."""
    data_parallel = sizes.replicate * sizes.shard
    return max(0, data_parallel - workload.bundles) * sizes.processes // data_parallel


def _fastest(
    own: PlannedLayout, layouts: list[MeshSizes], suits_model: LayoutTest, planned: Callable[[MeshSizes], PlannedLayout]
) -> PlannedLayout:
    """Trace the layouts whose best case could beat the best so far, the most promising first."""
    limit = own.seconds / WORTH_CHANGING
    best_cases = {sizes: _best_case(own.estimator, sizes) for sizes in layouts if sizes != own.estimator.sizes}
    ranked = sorted((sizes for sizes in best_cases if best_cases[sizes] < limit), key=best_cases.__getitem__)
    promising = itertools.islice(filter(suits_model, ranked), MAX_CANDIDATES)
    best = own
    if not own.trains:
        best = next((layout for layout in map(planned, promising) if layout.trains), own)
        limit = best.seconds
    for sizes in itertools.islice(promising, MAX_CHALLENGERS):
        if best_cases[sizes] >= limit:
            break
        estimator = MemoryEstimator(own.estimator.workload, sizes)
        if option := quickest_option(estimator, limit):
            challenger = PlannedLayout(estimator, plan_of(estimator, option))
            if challenger.trains:
                best = challenger
                limit = best.seconds
    return best


def _best_case(traced: MemoryEstimator, sizes: MeshSizes) -> float:
    """Return the seconds of a layout's fastest option that a rough count of memory does not rule out.

    No model is built for it. `traced` is another layout's estimator, which tells how much the layers keep of a token.
    """
    workload = traced.workload
    timer = TimeEstimator(workload, traced.shape, sizes)
    inputs = traced.shape.layers * timer.payloads.hidden  # bytes for each token
    times = [math.inf]
    for option in options_of(workload, sizes):
        inner = max(0, traced.fake_model.saved_per_token(option.recompute) - inputs)
        # The first stage of a pipeline holds a pack for each stage, so as much as all the layers keep of one.
        saved = (inputs + inner * traced.sizes.tensor / sizes.tensor) / sizes.sequence
        offloaded = 0.0
        if option.offload_activations:
            offloaded = saved if option.recompute == "none" else inputs / sizes.sequence
        load = workload.rank_load(sizes, option.micro_tokens)
        fits_host = load.tokens * offloaded * workload.cluster.ranks_per_machine <= workload.cluster.host_memory
        fits_device = _weight_bytes(timer, option, load.packs) + load.tokens * (saved - offloaded) <= workload.memory
        if fits_host and fits_device:
            times.append(timer.step_time(option, offloaded / sizes.pipeline).training_seconds)
    return min(times)


def _weight_bytes(timer: TimeEstimator, option: Option, packs: int) -> float:
    """Return roughly the bytes of a rank's weights, gradients and optimizer state, with FSDP's whole copies."""
    sizes = timer.sizes
    payloads = timer.payloads
    total = 0.0
    if not timer.workload.recipe.parallel.offload:
        total += timer.shape.model_state_bytes * sizes.replicate / sizes.processes
    if sizes.weight_shards > 1:
        total += payloads.root_weights
        if not option.fsdp_policy.reshard:
            total += payloads.layer_weights + payloads.expert_weights
        if not option.fsdp_policy.reduce_each_pack and packs > 1:
            total += (payloads.dense_gradients + payloads.expert_gradients) * (1 - 1 / sizes.weight_shards)
    return total


def _suits_model(workload: Workload, sizes: MeshSizes) -> bool:
    try:
        check_fit(workload.model.architecture, workload.traits, sizes, workload.model.packed)
    except InputError:
        return False
    return True


def _likely_layouts(workload: Workload, recipe_sizes: MeshSizes, suits_model: LayoutTest) -> list[MeshSizes]:
    """Return the layouts whose axes each suit the model, those nearest the recipe's first.

    Checking each axis alone rules out most layouts for the price of a few checks.
    """
    layouts = [
        sizes
        for sizes in _all_layouts(workload, recipe_sizes.processes)
        if all(suits_model(MeshSizes(**{axis: getattr(sizes, axis)})) for axis in SPLITTING_AXES)
    ]
    return sorted(layouts, key=lambda sizes: _distance(workload, sizes, recipe_sizes))


def _all_layouts(workload: Workload, processes: int) -> Iterator[MeshSizes]:
    """Yield the layouts of this many ranks that the recipe allows."""
    recipe = workload.recipe
    settings = recipe.parallel
    machines = max(1, processes // workload.cluster.ranks_per_machine)
    choices: dict[str, tuple[int, ...]] = dict.fromkeys(SPLITTING_AXES, AXIS_SIZES)
    # Replicas save time by keeping FSDP's collectives off a slow link: the network, or any link at all.
    replicas = {processes, *(count for count in range(1, machines + 1) if machines % count == 0)}
    choices["replicate"] = tuple(sorted(replicas)) if workload.on_accelerator else (1,)
    if recipe.lora and recipe.lora.dora:
        choices["tensor"] = (1,)
    if recipe.kernels.attention == "stock":
        choices["sequence"] = (1,)
    for axis in settings.model_fields_set & choices.keys():
        choices[axis] = (getattr(settings, axis),)
    for values in itertools.product(*choices.values()):
        changed = settings.model_copy(update=dict(zip(choices, values, strict=True)))
        with contextlib.suppress(InputError):  # the sizes must multiply to the number of ranks
            yield MeshSizes.of(changed, processes)


def _distance(workload: Workload, sizes: MeshSizes, recipe_sizes: MeshSizes) -> tuple[int, ...]:
    """Return a key that puts first the layouts that leave no rank idle, and among them those nearest the recipe's."""
    expert, *others = (getattr(sizes, axis) // getattr(recipe_sizes, axis) for axis in SEARCHED_AXES)
    axes_added = sum(factor > 1 for factor in others)
    return idle_ranks(workload, sizes), axes_added, *reversed(others), expert > 1, -expert


def _widest_experts(layouts: Iterable[MeshSizes], workload: Workload, recipe_sizes: MeshSizes) -> Iterator[MeshSizes]:
    """Of the layouts that differ only in how wide their expert parallelism is, yield the widest."""
    for _, alike in itertools.groupby(layouts, key=lambda sizes: _distance(workload, sizes, recipe_sizes)[:-1]):
        yield next(alike)
