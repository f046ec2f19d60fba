"""The settings that trade speed for memory, and the values that a recipe leaves open for each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treadle.models.replacements.activation_checkpoint import MODES
from treadle.parallel.fsdp import FsdpPolicy
from treadle.parallel.mesh import MeshSizes
from treadle.planning.workload import Workload
from treadle.runtime.errors import InputError

# The tokens of a pack (a micro-batch) on one rank, beyond which a larger pack is hardly faster. In bf16 matmuls are
# quicker, so the fixed cost of a pack (casting weights, adding gradients) weighs more.
EFFICIENT_TOKENS = {("cpu", torch.float32): 640, ("cpu", torch.bfloat16): 2048}
DEFAULT_EFFICIENT_TOKENS = 16384


@dataclass(frozen=True)
class Option:
    """One value for each setting that changes only speed and memory."""

    micro_tokens: int
    recompute: str
    fsdp_policy: FsdpPolicy
    offload_activations: bool = False

    def recipe_values(self) -> dict[str, Any]:
        """Return the values by their keys in a recipe."""
        return {
            "batch.micro_tokens": self.micro_tokens,
            "train.recompute": self.recompute,
            "parallel.reshard_after_forward": self.fsdp_policy.reshard,
            "parallel.reduce_every": "pack" if self.fsdp_policy.reduce_each_pack else "step",
            "parallel.offload_activations": self.offload_activations,
        }


def possible_recompute_modes(workload: Workload) -> list[str]:
    """Return the modes of activation checkpointing that the model allows, from the fastest to the leanest."""
    selective = not workload.traits.modifies_matmul_outputs
    return [mode for mode in MODES if selective or mode != "selective"]


def options_of(workload: Workload, sizes: MeshSizes) -> Iterator[Option]:
    """Yield each option that the recipe allows, from the one that needs most memory to the leanest.

    On a CPU this is also the order of their measured speeds.
    """
    recipe = workload.recipe
    recompute_modes = possible_recompute_modes(workload)
    if recipe.train.recompute not in ("auto", *recompute_modes):
        raise InputError(
            "train.recompute: this model changes its matmuls' outputs in place, so use full in place of selective"
        )
    efficient = EFFICIENT_TOKENS.get((workload.device.type, workload.dtype), DEFAULT_EFFICIENT_TOKENS) * sizes.sequence
    # Packs may be larger, to hold samples that share a prefix.
    for_sharing = min(workload.sharing_tokens, 8 * efficient)
    pack_sizes = [size for size in (for_sharing, for_sharing // 2, for_sharing // 4) if size > efficient]
    pack_sizes += [efficient, efficient // 2, efficient // 4, efficient // 8]

    for offload, recompute, reduce_every, reshard, tokens in itertools.product(
        _choices(recipe.parallel.offload_activations, [False, True] if workload.on_accelerator else [False]),
        _choices(recipe.train.recompute, recompute_modes),
        _choices(recipe.parallel.reduce_every, ["step", "pack"]),
        _choices(recipe.parallel.reshard_after_forward, [False, True]),
        _choices(recipe.batch.micro_tokens, pack_sizes),
    ):
        # A CPU's heap is trimmed only with resharding, and its holes would take all that recomputation saves.
        trimmed = (
            workload.device.type == "cpu" and recompute != "none" and recipe.parallel.reshard_after_forward == "auto"
        )
        yield Option(tokens, recompute, FsdpPolicy(reshard or trimmed, reduce_every == "pack"), offload)


def leanest_option(workload: Workload, sizes: MeshSizes) -> Option:
    """Return the option that needs least of a device's memory."""
    return list(options_of(workload, sizes))[-1]


def _choices(given: Any, open_values: list[Any]) -> list[Any]:
    return open_values if given == "auto" else [given]
