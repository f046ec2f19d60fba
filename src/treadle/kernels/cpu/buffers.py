"""Results that fill the holes in a CPU's heap.

torch asks glibc for aligned blocks, and gets none from a hole of just that size. So what one layer frees is of no use
to the next, and the holes add a third to the activations. NumPy asks for plain blocks, which are aligned here.
"""

import math

import numpy as np
import torch
from torch import Tensor

from treadle.kernels.cpu import is_real

LARGE = 1 << 14  # elements
CARRIERS = {torch.float32: np.float32, torch.bfloat16: np.int16}  # NumPy has no bf16
SPARE = 256  # bytes: room to align, and for one of torch's blocks to fit the hole later


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """On a CPU, by default in the dtype of `like`."""
    count = math.prod(shape)
    dtype = dtype or like.dtype
    if count < LARGE or dtype not in CARRIERS or not is_real(like):
        return like.new_empty(shape, dtype=dtype)
    block = np.empty(count + SPARE // dtype.itemsize, CARRIERS[dtype])
    start = -block.ctypes.data % 64 // dtype.itemsize
    return torch.from_numpy(block[start : start + count].reshape(shape)).view(dtype)
