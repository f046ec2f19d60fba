"""What `sampler.rows: auto` means, for a run and for its plan."""

import torch

from treadle.models.probe import ModelTraits
from treadle.sampling.engine.cache.budget import whole_pages

OVERSUBSCRIPTION = 4  # completions in progress for each of the longest that the cache has room for


def automatic_size(
    traits: ModelTraits, memory: float, max_length: int, dtype: torch.dtype, wanted: int
) -> tuple[int, int | None]:
    """Return the `slots` and the `cache_bytes` for a batch of `wanted` completions.

    The cache has room for as many of the longest sequences as fit. Most are shorter or share a prompt, so more than
    that may run at once, and are preempted if they outgrow it.
    """
    longest = traits.slots_in(memory, max_length, dtype)
    slot_bytes = traits.slot_bytes(whole_pages(max_length), dtype) + traits.recurrent_bytes  # with a snapshot
    pages_dominate = slot_bytes > 2 * OVERSUBSCRIPTION * traits.recurrent_bytes
    if OVERSUBSCRIPTION <= longest < wanted and pages_dominate and not traits.unpackable:
        return min(wanted, OVERSUBSCRIPTION * longest), longest * slot_bytes
    return min(wanted, longest), None
