"""The bytes that the optimizer takes, for the planner. A weight's gradient has the weight's own dtype."""

import math
from collections.abc import Sequence

import torch

from treadle.kernels.rounding import slice_elements
from treadle.optim import eight_bit

# For each element of a slice, by `optimizer.bits`: the weight in fp32 with the rounding's copies, and in 8 bits also
# both moments in fp32 with the quantiser's copies. The Triton kernel needs none, so this is an upper bound.
SLICE_BYTES = {32: 16, 8: 32}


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
    return SLICE_BYTES[bits] * min(math.ceil(shard_elements), slice_elements(device))
