"""What to change in a recipe that does not fit. Each change is planned in turn, and named only if it then fits."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.parallel.fit import check_fit
from treadle.parallel.mesh import MeshSizes
from treadle.planning.host_memory import host_memory, machine_gib
from treadle.planning.memory_estimate import MemoryEstimator
from treadle.planning.memory_plan import smallest_plan
from treadle.planning.options import leanest_option, options_of
from treadle.planning.workload import Workload
from treadle.recipe.load import load_recipe
from treadle.runtime.errors import InputError

HALVINGS = 3  # of the samples' length or the sampler's rows, and doublings of the ranks

Change = list[str]  # overrides that are made together


def remedies(estimator: MemoryEstimator) -> list[str]:
    """Return changes that each make the recipe's training steps fit in this layout: the mildest of each kind."""
    workload = estimator.workload
    recipe = workload.recipe
    # Settings that cost only speed come first, and every other change includes them.
    given = {
        "batch.micro_tokens": recipe.batch.micro_tokens,
        "train.recompute": recipe.train.recompute,
        "parallel.reshard_after_forward": recipe.parallel.reshard_after_forward,
        "parallel.reduce_every": recipe.parallel.reduce_every,
        "parallel.offload_activations": recipe.parallel.offload_activations,
    }
    freed = [f"{key}=auto" for key, value in given.items() if value != "auto"]
    if freed and (change := _first_that_fits(estimator, [*([each] for each in freed), freed])):
        return [f"set {' '.join(change)}"]

    found = list(_larger_host(estimator))
    for kind in (_fewer_rollouts, _leaner_state, _adapters, _shorter_samples, _more_ranks):
        changes = list(kind(estimator))
        with_freed = [[*change, *freed] for change in changes] if freed else []
        if change := _first_that_fits(estimator, [*changes, *with_freed]):
            found.append(f"set {' '.join(change)}")
    return found


def _larger_host(estimator: MemoryEstimator) -> Iterator[str]:
    """Yield the memory that a machine needs, if that is all which the leanest option lacks."""
    options = list(options_of(estimator.workload, estimator.sizes))
    leanest = options[-1]
    for option in (replace(leanest, offload_activations=False), leanest):
        if option in options and estimator.peak(option).total <= estimator.workload.memory:
            yield f"use a machine with {machine_gib(host_memory(estimator, option).total)} GiB of host memory"
            return


def _fewer_rollouts(estimator: MemoryEstimator) -> Iterator[Change]:
    """Yield smaller KV caches for a sampler that shares a rank's device."""
    sampler = estimator.rollout_sampler
    if sampler and estimator.workload.cluster.sampler_rank is not None:
        halved = (sampler.slots >> halvings for halvings in range(1, HALVINGS + 1))
        yield from ([f"sampler.rows={slots}"] for slots in halved if slots)


def _leaner_state(estimator: MemoryEstimator) -> Iterator[Change]:
    """Yield the changes that keep training the same weights, in less of the device's memory."""
    recipe = estimator.workload.recipe
    narrower = []
    if recipe.optimizer.bits == 32:
        narrower.append("optimizer.bits=8")
    if recipe.train.weights == "fp32" and estimator.workload.dtype.itemsize == 2:
        narrower.insert(0, "train.weights=bf16")
    if not recipe.lora:  # an adapter's state is small as it is
        yield from ([override] for override in narrower)
        if len(narrower) > 1:
            yield narrower
    if estimator.workload.on_accelerator and not recipe.parallel.offload:
        yield ["parallel.offload=true"]


def _adapters(estimator: MemoryEstimator) -> Iterator[Change]:
    recipe = estimator.workload.recipe
    if not recipe.lora:
        yield ["lora={}"]
    if not recipe.quantised:
        yield ["lora.quantize=nf4"]


def _shorter_samples(estimator: MemoryEstimator) -> Iterator[Change]:
    workload = estimator.workload
    if workload.recipe.objective.sampling:  # a rollout's length is not that of a row
        return
    positions = workload.rows.longest // (2 if workload.needs.blocks else 1)
    for halvings in range(1, HALVINGS + 1):
        yield [f"data.max_length={positions >> halvings}"]


def _more_ranks(estimator: MemoryEstimator) -> Iterator[Change]:
    if not estimator.workload.on_accelerator:  # a CPU's ranks share one memory
        return
    sizes = estimator.sizes
    for doublings in range(1, HALVINGS + 1):
        change = [f"parallel.processes={sizes.processes << doublings}"]
        if estimator.workload.recipe.parallel.shard != "auto":
            change.append("parallel.shard=auto")
        yield change


def _first_that_fits(estimator: MemoryEstimator, changes: Iterable[Change]) -> Change | None:
    for change in changes:
        try:
            workload, sizes = _changed(estimator, change)
            changed = MemoryEstimator(workload, sizes)
            if changed.peak(leanest_option(workload, sizes), traced=False).total > workload.memory:
                continue
            plan = smallest_plan(changed)
        except InputError:  # the recipe or the model does not allow it
            continue
        if plan.fits_device and plan.fits_host:
            return change
    return None


def _changed(estimator: MemoryEstimator, change: Change) -> tuple[Workload, MeshSizes]:
    """Return the workload and the layout that these overrides give."""
    workload = estimator.workload
    recipe = load_recipe(workload.recipe, change)
    model = workload.model.prepared((), FrozenBase.of(recipe.lora), workload.model.frozen)
    rows = workload.rows
    max_length = recipe.data.max_length
    if isinstance(max_length, int) and max_length != workload.recipe.data.max_length:
        longest = max_length * (2 if workload.needs.blocks else 1)
        rows = replace(rows, longest=longest, mean=min(rows.mean, longest))
    sizes = estimator.sizes
    if recipe.parallel.processes not in ("auto", sizes.processes):
        sizes = replace(sizes, shard=sizes.shard * int(recipe.parallel.processes) // sizes.processes)
        check_fit(model.architecture, workload.traits, sizes, model.packed)
    return replace(workload, recipe=recipe, model=model, rows=rows), sizes
