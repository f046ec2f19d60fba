"""Choosing the `auto` settings that save memory: micro-batch size, activation checkpointing and the FSDP policy."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import INTERPRETER_BYTES, MemoryEstimator, Peak
from treadle.planning.workload import Workload
from treadle.runtime.errors import InputError

# The tokens of a pack (a micro-batch) on one rank, beyond which a larger pack is hardly faster. In bf16 matmuls are
# quicker, so the fixed cost of a pack (casting weights, adding gradients) weighs more.
EFFICIENT_TOKENS = {("cpu", torch.float32): 640, ("cpu", torch.bfloat16): 2048}
DEFAULT_EFFICIENT_TOKENS = 16384


@dataclass(frozen=True)
class MemoryPlan:
    """The settings that were chosen, with the memory that they are estimated to need."""

    micro_tokens: int
    recompute: str
    fsdp_policy: FsdpPolicy
    available: float  # bytes
    peak: Peak | None = None  # None for a run so small that no estimate is needed

    @property
    def fits(self) -> bool:
        return not self.peak or self.peak.total <= self.available

    def describe(self, sharded: bool) -> str:
        parts = [f"packs of up to {self.micro_tokens:,} tokens", f"recompute {self.recompute}"]
        if sharded:
            parts.append(f"reshard_after_forward {str(self.fsdp_policy.reshard).lower()}")
            parts.append(f"reduce_every {'pack' if self.fsdp_policy.reduce_each_pack else 'step'}")
        needed = f"about {self.peak.total / 2**30:.1f}" if self.peak else "a small part"
        warning = "" if self.fits else ", so it may run out; `treadle plan` shows where it goes"
        return f"{', '.join(parts)}; {needed} of {self.available / 2**30:.1f} GiB{warning}"


def plan(workload: Workload, sizes: MeshSizes) -> MemoryPlan:
    """Return the settings for a run. A tiny run skips the estimate, which would take longer than its training."""
    fastest = MemoryPlan(*next(_options(workload, sizes)), workload.memory)
    tokens = workload.rank_load(sizes, fastest.micro_tokens).tokens
    heads = sum(call.heads for call in workload.traits.calls)
    weights = sum(source.size for source in (workload.model, workload.other) if source)
    # Far more than any model takes: 4 bytes for each weight and token, and all of attention's scores.
    ceiling = INTERPRETER_BYTES + 4 * weights * (tokens + 16) + 16 * heads * tokens**2
    if weights > 0 and ceiling < workload.memory / 2:
        return fastest
    return fastest_fit(MemoryEstimator(workload, sizes))


def fastest_fit(estimator: MemoryEstimator) -> MemoryPlan:
    """Return the fastest plan that fits in memory, or the smallest plan if none fits."""
    memory = estimator.workload.memory
    options = list(_options(estimator.workload, estimator.sizes))
    fastest_tokens = options[0][0]
    smallest_tokens = options[-1][0]
    for tokens, recompute, fsdp_policy in options:
        # Each new pack size costs a trace, so first see whether the weights alone, or the smallest packs, are too much.
        checks: list[tuple[int, str | None]] = [(tokens, None)]
        if tokens != fastest_tokens:
            checks.append((smallest_tokens, recompute))
        checks.append((tokens, recompute))
        if all(estimator.peak(size, mode, fsdp_policy).total <= memory for size, mode in checks):
            break
    return MemoryPlan(tokens, recompute, fsdp_policy, memory, estimator.peak(tokens, recompute, fsdp_policy))


def _options(workload: Workload, sizes: MeshSizes) -> Iterator[tuple[int, str, FsdpPolicy]]:
    """Yield each (micro_tokens, recompute, FSDP policy) that the recipe allows, fastest first."""
    recipe = workload.recipe
    selective = not (workload.traits.modifies_matmul_outputs or workload.compiled)
    if recipe.train.recompute == "selective" and not selective:
        raise InputError(
            "train.recompute: this model changes its matmuls' outputs in place, so use full in place of selective"
        )
    efficient = EFFICIENT_TOKENS.get((workload.device.type, workload.dtype), DEFAULT_EFFICIENT_TOKENS) * sizes.sequence
    # Packs may be larger, to hold samples that share a prefix.
    for_sharing = min(workload.sharing_tokens, 8 * efficient)
    pack_sizes = [size for size in (for_sharing, for_sharing // 2, for_sharing // 4) if size > efficient]
    pack_sizes += [efficient, efficient // 2, efficient // 4, efficient // 8]

    def choices(given: Any, fastest_first: list[Any]) -> list[Any]:
        return fastest_first if given == "auto" else [given]

    for recompute, reduce_every, reshard, tokens in itertools.product(
        choices(recipe.train.recompute, ["none", "selective", "full"] if selective else ["none", "full"]),
        choices(recipe.parallel.reduce_every, ["step", "pack"]),
        choices(recipe.parallel.reshard_after_forward, [False, True]),
        choices(recipe.batch.micro_tokens, pack_sizes),
    ):
        # A CPU's heap is trimmed only with resharding, and its holes would take all that recomputation saves.
        trimmed = (
            workload.device.type == "cpu" and recompute != "none" and recipe.parallel.reshard_after_forward == "auto"
        )
        yield tokens, recompute, FsdpPolicy(reshard or trimmed, reduce_each_pack=reduce_every == "pack")
