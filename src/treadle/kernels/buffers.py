"""Results that fill the holes in a CPU's heap.

torch asks glibc for aligned blocks, and gets none from a hole of just that size. So what one layer frees is of no use
to the next, and the holes add a third to the activations. NumPy asks for plain blocks, which are aligned here.
"""

import math

import numpy as np
import torch
from torch import Tensor

from treadle.kernels.native import is_real

LARGE = 1 << 14  # elements
SPARE = 64  # of them: room to align, and for one of torch's blocks to fit the hole later


def empty(like: Tensor, *shape: int) -> Tensor:
    """On a CPU, in the dtype of `like`."""
    count = math.prod(shape)
    if count < LARGE or like.dtype != torch.float32 or not is_real(like):
        return like.new_empty(shape)
    block = np.empty(count + SPARE, np.float32)
    start = -block.ctypes.data % 64 // 4
    return torch.from_numpy(block[start : start + count].reshape(shape))
