"""Resolving `train.compile`.

`auto` judges from the recipe and the plan of the whole run. It times nothing, and looks at neither the steps that are
left nor the compiler's cache, so a resumed run chooses as the unbroken one did.
"""

import warnings
from dataclasses import dataclass

from treadle.models.moe import experts_of
from treadle.models.replacements import block_compile, fp8
from treadle.parallel.mesh import Mesh
from treadle.planning.memory_plan import MemoryPlan
from treadle.planning.workload import Workload
from treadle.recipe.conflicts import compile_unsupported_reason
from treadle.runtime.errors import InputError

# Both are assumptions, not measurements. The gain is over eager layers that already have the Triton kernels.
COMPILE_SECONDS = 60
GAIN = 0.05  # of a step's time


@dataclass(frozen=True)
class CompileChoice:
    """Whether a run's layers are compiled."""

    enabled: bool
    reason: str | None = None  # why `auto` does not compile on a GPU


def choose_compilation(workload: Workload, plan: MemoryPlan, mesh: Mesh) -> CompileChoice:
    """Return the choice, which is the same on all ranks. Refuse `train.compile: true` where it cannot work."""
    wanted = workload.recipe.train.compile
    intended = intended_compilation(workload, plan, workload.device.type)
    if not intended.enabled:
        return intended
    failure = next(filter(None, mesh.gather(_failure(workload))), None)
    if failure and wanted is True:
        raise InputError(f"train.compile cannot run here, because {failure}; set train.compile: false")
    if failure:
        warnings.warn(f"train.compile: the run is not compiled, because {failure}", stacklevel=2)
    return CompileChoice(not failure, failure)


def intended_compilation(workload: Workload, plan: MemoryPlan, kind: str) -> CompileChoice:
    """Return the choice on this kind of device, provided that the compiler passes its self-test there."""
    wanted = workload.recipe.train.compile
    if wanted != "auto":
        return CompileChoice(wanted)
    if kind != "cuda":
        return CompileChoice(False)
    reason = why_it_would_not_pay(workload, plan)
    return CompileChoice(not reason, reason)


def why_it_would_not_pay(workload: Workload, plan: MemoryPlan) -> str | None:
    """Return why `auto` leaves a run on a GPU uncompiled, or None if it compiles."""
    recipe = workload.recipe
    model = workload.model.architecture
    if reason := compile_unsupported_reason(recipe):
        return f"the recipe has {reason}"
    if plan.option.recompute == "tiled":
        return "tiled layers run eagerly"
    if recipe.train.precision == "fp8":  # uncompiled, its casts cost more than its matmuls save
        return None
    if workload.dtype.itemsize != 2:
        return "in fp32 the matmuls take nearly all the time"
    if workload.emulates_bf16:
        return "in emulated bf16 the matmuls take nearly all the time"
    if not workload.packable:
        return "the model runs its own attention"
    if experts_of(model) or workload.traits.mixers:
        return "most of an MoE or recurrent layer stays eager"
    if workload.needs.reference or recipe.objective.sampling:
        return "the policy would round differently from the model that it is compared with"
    if plan.option.recompute == "full" and not recipe.lora:
        return "an eager recomputation skips each layer's last matmul, which saves as much"
    if not workload.trains or workload.steps is None:
        return "the number of training steps is unknown"
    if plan.time is None or GAIN * plan.time.seconds * workload.steps < COMPILE_SECONDS:
        return f"that pays only in a run of over {COMPILE_SECONDS / GAIN / 60:.0f} minutes"
    return None


def _failure(workload: Workload) -> str | None:
    """Return why compiled code cannot be used on this rank, or None if it can."""
    device = workload.device
    missing = block_compile.missing_requirement(device)
    if missing or device.type == "cpu":
        return missing
    if workload.recipe.train.precision == "fp8":
        return fp8.unsupported_reason(device, compiled=True)
    return block_compile.self_test(device, workload.dtype)
