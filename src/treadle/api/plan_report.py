"""`treadle plan`: the layout and the settings that suit a cluster, and where a rank's memory and time then go."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from treadle.api.plan_cluster import ClusterOptions, PlannedCluster, cluster_of
from treadle.api.plan_workload import workload_of
from treadle.data.chat.positions import has_position_table, max_length_of, positions_of
from treadle.parallel import devices
from treadle.parallel.devices import USABLE
from treadle.parallel.mesh import MeshSizes
from treadle.planning.advice import remedies
from treadle.planning.card_support import EMULATED_BF16
from treadle.planning.layout_search import SEARCHED_AXES, PlannedLayout, idle_ranks, search_layouts
from treadle.planning.memory_plan import MemoryPlan, fastest_fit
from treadle.planning.workload import Workload
from treadle.recipe.settings import Recipe
from treadle.training.compile_choice import intended_compilation

MB = 2**20
GIB = 2**30


def plan_recipe(
    recipe: Recipe,
    options: ClusterOptions | None = None,
    data: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
) -> dict[str, Any]:
    """Return what `treadle plan --json` prints. By default the devices are this machine's."""
    hardware = cluster_of(recipe, options or ClusterOptions())
    progress("reading the model's config and the rows")
    workload, lengths_note = workload_of(recipe, hardware.kind, hardware.memory, data, hardware.cluster)
    progress("tracing the model's memory under each setting and layout that may fit")
    own, best = search_layouts(workload, MeshSizes.of(recipe.parallel, hardware.processes))
    plan = best.plan
    option = plan.option
    sizes = best.estimator.sizes
    assert plan.peak
    peak = plan.peak
    if plan.sampler and workload.cluster.sampler_rank is not None and plan.sampler.peak.total > peak.total:
        peak = plan.sampler.peak
    peak_at = peak.moment
    if sizes.pipeline > 1:
        peak_at += f", on stage {peak.stage + 1}"
    overrides = [*_layout_overrides(own, best), *_setting_overrides(best, hardware)]
    compilation = intended_compilation(workload, plan, hardware.kind)
    if not best.trains:
        progress("it does not fit, so planning each change that may help")
    problems = list(_problems(best))
    return {
        "peak_memory_mb": round(peak.total / MB, 1),
        "available_mb": round(hardware.memory / MB, 1),
        "fits": plan.fits,
        "problems": problems,
        "parallel": {
            "processes": hardware.processes,
            **vars(sizes),
            "reshard_after_forward": option.fsdp_policy.reshard,
            "reduce_every": "pack" if option.fsdp_policy.reduce_each_pack else "step",
            "offload_activations": option.offload_activations,
        },
        "micro_tokens": option.micro_tokens,
        "recompute": option.recompute,
        "compile": compilation.enabled,
        "why_not_compiled": compilation.reason,
        "overrides": overrides,
        "device": hardware.kind,
        "precision": _precision(workload),
        "peak_at": peak_at,
        "memory_mb": _in_mb(peak.parts),
        "host_memory_mb": _in_mb(plan.host.parts),
        "host_available_mb": round(plan.host_available / MB, 1),
        **_times(workload, plan),
        "assumed": _assumed(hardware) if workload.on_accelerator else None,
        "notes": [lengths_note, *_warnings(workload, plan), *_caveats(own, best, hardware), *problems],
    }


def _precision(workload: Workload) -> str:
    """Return `train.precision`, with `auto` resolved."""
    if workload.recipe.train.precision != "auto":
        return workload.recipe.train.precision
    return next(name for name, dtype in devices.DTYPES.items() if dtype == workload.dtype)


def _in_mb(parts: dict[str, float]) -> dict[str, float]:
    return {name: round(size / MB, 1) for name, size in parts.items()}


def _times(workload: Workload, plan: MemoryPlan) -> dict[str, Any]:
    """Return the estimates of time. They are None on a CPU, and `hours` is also if the run's length is unknown."""
    if not plan.time:
        return {"tokens_per_second": None, "step_seconds": None, "steps": workload.steps, "hours": None, "seconds": {}}
    seconds = plan.time.seconds
    return {
        "tokens_per_second": round(workload.step_tokens / seconds, 1),
        "step_seconds": round(seconds, 4),
        "steps": workload.steps,
        "hours": round(workload.steps * seconds / 3600, 4) if workload.steps else None,
        "seconds": {name: round(part, 4) for name, part in plan.time.parts.items()},
    }


def _assumed(hardware: PlannedCluster) -> dict[str, Any]:
    cluster = hardware.cluster
    return {
        "gpu": cluster.card.name,
        "memory_gib": round(hardware.memory / USABLE[hardware.kind] / GIB, 1),
        "teraflops": cluster.card.teraflops,
        "memory_gb_per_second": cluster.card.bandwidth,
        "link_gb_per_second": cluster.card.link,
        "network_gb_per_second": cluster.network,
        "pcie_gb_per_second": cluster.card.pcie,
        "ranks_per_machine": cluster.ranks_per_machine,
        "host_memory_gb": round(cluster.host_memory / USABLE["cpu"] / GIB),
    }


def _layout_overrides(own: PlannedLayout, best: PlannedLayout) -> Iterator[str]:
    for axis in SEARCHED_AXES:
        size = getattr(best.estimator.sizes, axis)
        if size != getattr(own.estimator.sizes, axis):
            yield f"parallel.{axis}={size}"


def _setting_overrides(best: PlannedLayout, hardware: PlannedCluster) -> list[str]:
    """Return the settings to give `train`, if it would pick others because it is not told the links' speeds."""
    if hardware.as_trained == hardware.cluster:
        return []
    workload = replace(best.estimator.workload, cluster=hardware.as_trained)
    if fastest_fit(best.estimator.on(workload)).option == best.plan.option:
        return []
    values = best.plan.option.recipe_values()
    return [f"{key}={json.dumps(value) if isinstance(value, bool) else value}" for key, value in values.items()]


def _warnings(workload: Workload, plan: MemoryPlan) -> Iterator[str]:
    """Yield what would make the run slow or wrong, although it may fit."""
    if warning := _beyond_context(workload):
        yield warning
    if workload.emulates_bf16:
        yield EMULATED_BF16
    elif workload.recipe.train.precision == "auto" and not workload.cluster.card.has_bf16:
        yield "this GPU has no bf16, so train.precision: auto is fp32; fp16 is several times faster"
    if warning := plan.slow_saves():
        yield warning


def _beyond_context(workload: Workload) -> str | None:
    """Return a warning if samples are longer than the model's context."""
    config = workload.model.config
    context = positions_of(config)
    longest = workload.rows.longest // (2 if workload.needs.blocks else 1)
    longest = min(longest, max_length_of(workload.recipe.data, config))
    if not context or longest <= context:
        return None
    problem = f"samples of {longest:,} tokens are longer than the model's context of {context:,}"
    if not has_position_table(config):
        return f"{problem}; to lengthen it, set rope_scaling and max_position_embeddings in model.config"
    return f"{problem}, and train refuses such a row; set data.max_length to {context} or less"


def _caveats(own: PlannedLayout, best: PlannedLayout, hardware: PlannedCluster) -> Iterator[str]:
    """Yield what the estimate leaves out or guesses, and why the layout is not the recipe's."""
    workload = best.estimator.workload
    if error := best.estimator.fake_model.trace_error:
        yield f"activations are only roughly known, since the model needs real values ({error})"
    if workload.on_accelerator and not hardware.known_card:
        yield f"the card is not known, so the speeds are an {hardware.cluster.card.name}'s; name the nearest with --gpu"
    if best.plan.fits and best.plan.time and not workload.steps:
        yield "the run's hours are unknown, since its steps are; set train.steps, or plan where the rows can be read"
    if best.plan.fits and best.plan.time and workload.recipe.objective.sampling:
        left_out = "vLLM's sampling, rewards and tools" if workload.recipe.sampler.url else "rewards and tools"
        yield f"the time leaves out {left_out}, and every rollout is taken to be as long as it may be"
    if idle := idle_ranks(workload, own.estimator.sizes):
        yield f"in the recipe's own layout, {idle} ranks would get no sample; a larger batch would give them work"
    if best is not own and own.trains and own.plan.time:
        yield f"the recipe's own layout fits too, at {own.plan.time.seconds:,.2f} s a step"
    sampler = best.plan.sampler
    sampler_device = workload.recipe.sampler.device
    if sampler and workload.cluster.sampler_rank is None:
        yield f"the sampler takes {sampler.peak.total / GIB:.1f} GiB on {sampler_device}, which no rank uses"
    elif sampler and workload.cluster.sampler_rank:
        yield f"rank {workload.cluster.sampler_rank} shares {sampler_device} with the sampler"


def _problems(best: PlannedLayout) -> Iterator[str]:
    """Yield what does not fit, with what to change."""
    sampler = best.plan.sampler
    if not best.trains:
        where = "" if best.plan.fits_host else " in the host's memory"
        changes = remedies(best.estimator)
        advice = ", or ".join(changes) or "no single change is enough; combine more devices, lora and shorter samples"
        yield f"it does not fit{where}: {advice}"
    if sampler and not sampler.fits and sampler.peak.total - sampler.size.total <= sampler.available:
        yield f"it does not fit: {sampler.problem()}"
