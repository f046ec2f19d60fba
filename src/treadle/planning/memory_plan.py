"""The `auto` settings that save memory: the fastest that fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.memory_estimate import INTERPRETER, MemoryEstimator, Peak
from treadle.planning.workload import Workload
from treadle.runtime.errors import InputError

# Tokens on one rank in one pack, from which a larger pack is hardly faster. In bf16 products are quicker, so the
# work for each pack (casting weights, adding gradients) weighs more.
ENOUGH = {("cpu", torch.float32): 640, ("cpu", torch.bfloat16): 2048}
ENOUGH_ELSEWHERE = 16384


@dataclass(frozen=True)
class MemoryPlan:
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


def plan(work: Workload, sizes: MeshSizes) -> MemoryPlan:
    """For a run. A toy is spared the estimate, which would take longer than its training."""
    fastest = MemoryPlan(*next(_options(work, sizes)), work.memory)
    tokens = work.load(sizes, fastest.micro_tokens).tokens
    heads = sum(call.heads for call in work.traits.calls)
    weights = sum(source.size for source in (work.model, work.other) if source)
    # Far more than any model takes: 4 bytes for each weight and token, and all of attention's scores.
    ceiling = INTERPRETER + 4 * weights * (tokens + 16) + 16 * heads * tokens**2
    return fastest if weights > 0 and ceiling < work.memory / 2 else fastest_fit(MemoryEstimator(work, sizes))


def fastest_fit(footprint: MemoryEstimator) -> MemoryPlan:
    """Or else the leanest."""
    memory = footprint.work.memory
    options = list(_options(footprint.work, footprint.sizes))
    for tokens, recompute, fsdp_policy in options:
        # Each new pack size costs a trace, so first see whether the weights alone, or the smallest packs, are too much.
        trials = (
            (tokens, None),
            *([(options[-1][0], recompute)] if tokens != options[0][0] else []),
            (tokens, recompute),
        )
        if all(footprint.peak(size, mode, fsdp_policy).total <= memory for size, mode in trials):
            break
    return MemoryPlan(tokens, recompute, fsdp_policy, memory, footprint.peak(tokens, recompute, fsdp_policy))


def _options(work: Workload, sizes: MeshSizes) -> Iterator[tuple[int, str, FsdpPolicy]]:
    """Fastest first. Packs grow to hold samples that share a prefix."""
    recipe = work.recipe
    selective = not (work.traits.edits_products or work.compiled)
    if recipe.train.recompute == "selective" and not selective:
        raise InputError("train.recompute: this model changes its products in place, so use full in place of selective")
    enough = ENOUGH.get((work.device.type, work.dtype), ENOUGH_ELSEWHERE) * sizes.sequence
    roomy = [size for halvings in range(3) if (size := min(work.sharing_tokens, 8 * enough) >> halvings) > enough]

    def choices(given: Any, fastest_first: list[Any]) -> list[Any]:
        return fastest_first if given == "auto" else [given]

    for recompute, reduce_every, reshard, tokens in itertools.product(
        choices(recipe.train.recompute, ["none", "selective", "full"] if selective else ["none", "full"]),
        choices(recipe.parallel.reduce_every, ["step", "pack"]),
        choices(recipe.parallel.reshard_after_forward, [False, True]),
        choices(recipe.batch.micro_tokens, roomy + [enough >> halvings for halvings in range(4)]),
    ):
        # A CPU's heap is trimmed only with resharding, and its holes would take all that recomputation saves.
        trimmed = work.device.type == "cpu" and recompute != "none" and recipe.parallel.reshard_after_forward == "auto"
        yield tokens, recompute, FsdpPolicy(reshard or trimmed, reduce_each_pack=reduce_every == "pack")
