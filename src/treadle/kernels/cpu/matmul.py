"""The native entry of the linear slot."""

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.cpu.buffers import empty

ONE_BLOCK = 576  # 2 x DEEP of `product_bf16.c`: the depth up to which its sums stay in registers


def serves(left: Tensor, right: Tensor) -> bool:
    plain = left.dtype in (torch.float32, torch.bfloat16) and right.dtype in (left.dtype, torch.float32)
    return plain and left.is_cpu and right.is_cpu and left.shape[1] == len(right) and left.numel() > 0 < right.numel()


def product(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    shape = (left.shape[0], right.shape[1])
    depth = left.shape[1]
    out = empty(left, *shape) if total is None else total
    assert out.shape == shape and out.dtype in (left.dtype, torch.float32)
    sizes = *shape, depth, total is not None
    if left.dtype == torch.float32:
        call(library("product").product, out, *out.stride(), left, *left.stride(), right, *right.stride(), *sizes)
        return out
    spare = out if out.dtype == torch.float32 or depth <= ONE_BLOCK else empty(out, *shape, dtype=torch.float32)
    call(library("product_bf16").product, *_stored(out), *_stored(left), *_stored(right), spare, *sizes)
    return out


def _stored(matrix: Tensor) -> tuple[Tensor | int, ...]:
    return matrix, *matrix.stride(), matrix.itemsize
