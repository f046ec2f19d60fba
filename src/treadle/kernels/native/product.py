"""The native entry of the linear slot."""

import torch
from torch import Tensor

from treadle.kernels.buffers import empty
from treadle.kernels.native import call, library


def serves(left: Tensor, right: Tensor) -> bool:
    plain = left.dtype == right.dtype == torch.float32 and left.is_cpu and right.is_cpu
    return plain and left.shape[1] == right.shape[0] and left.numel() > 0 < right.numel()


def product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    shape = left.shape[0], right.shape[1]
    out = empty(left, *shape) if total is None else total
    assert (out.shape, out.dtype) == (shape, left.dtype)
    matrices: tuple[Tensor | int, ...] = out, *out.stride(), left, *left.stride(), right, *right.stride()
    call(library("product").product, *matrices, *shape, left.shape[1], total is not None)
    return out
