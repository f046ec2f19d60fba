"""Output buffers that reuse the gaps in the CPU heap.

torch asks glibc for aligned blocks, and glibc never takes one from a gap of exactly that size. So the memory that one
layer frees is of no use to the next, and the gaps add a third to the activations' memory. NumPy asks for unaligned
blocks, which do fit, and they are aligned here.
"""

import math

import numpy as np
import torch
from torch import Tensor

from treadle.kernels.cpu import is_real

LARGE = 1 << 14  # smaller tensors are left to torch
NUMPY_DTYPES = {torch.float32: np.float32, torch.bfloat16: np.int16}  # NumPy has no bf16
SPARE = 256  # bytes: room to align the block, and for one of torch's blocks to fit in its gap later


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised CPU tensor, by default in the dtype of `like`."""
    count = math.prod(shape)
    dtype = dtype or like.dtype
    # The sampler keeps no activations, so it leaves no gaps.
    if count < LARGE or torch.is_inference_mode_enabled() or dtype not in NUMPY_DTYPES or not is_real(like):
        return like.new_empty(shape, dtype=dtype)
    block = np.empty(count + SPARE // dtype.itemsize, NUMPY_DTYPES[dtype])
    start = -block.ctypes.data % 64 // dtype.itemsize
    return torch.from_numpy(block[start : start + count].reshape(shape)).view(dtype)
