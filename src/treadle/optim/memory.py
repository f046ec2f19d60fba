"""The bytes that the optimizer takes, for the planner. A weight's gradient has the weight's own dtype."""

import math
from collections.abc import Sequence

import torch

from treadle.optim import eight_bit

# The most elements that the plain update holds in fp32 at a time. A CPU needs them to fit its cache, and an accelerator
# needs few kernel launches.
SLICE_ON_CPU = 2**18
SLICE_ELSEWHERE = 2**24
# For each element of a slice: the weight, its gradient and two moments in fp32, and the rounding's or the
# quantiser's copies.
SLICE_BYTES = 32


def state_bytes(shape: Sequence[int], muon: bool, bits: int) -> float:
    """Return the bytes of optimizer state for each element of a trained weight, whatever the weight's dtype."""
    if muon:
        return 4
    if bits == 8 and len(shape) > 1 and shape[-1] % eight_bit.BLOCK == 0:
        return 2 + 8 / eight_bit.BLOCK  # two codes, and two fp32 scales for each block
    return 8


def update_bytes(shard_elements: float, weight_bytes: int, bits: int, device: torch.device) -> int:
    """Return the most bytes of temporary tensors while one shard is updated, beside Muon's iteration."""
    if weight_bytes == 4 and bits == 32:  # torch's fused kernel makes none
        return 0
    return SLICE_BYTES * min(math.ceil(shard_elements), SLICE_ON_CPU if device.type == "cpu" else SLICE_ELSEWHERE)
