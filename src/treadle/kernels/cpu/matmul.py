"""The native back end of the linear slot: a matmul in C, in fp32 or bf16."""

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.cpu.buffers import empty

ONE_BLOCK = 576  # 2 x BLOCK_DEPTH of matmul_bf16.c: up to this depth, its sums stay in registers


def supports(left: Tensor, right: Tensor) -> bool:
    """Return whether the C kernels can multiply these operands."""
    if left.dtype not in (torch.float32, torch.bfloat16) or right.dtype not in (left.dtype, torch.float32):
        return False
    return left.is_cpu and right.is_cpu and left.shape[1] == len(right) and left.numel() > 0 and right.numel() > 0


def native_matmul(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `left @ right`, or add it in place to `total`."""
    shape = (left.shape[0], right.shape[1])
    depth = left.shape[1]
    out = empty(left, *shape) if total is None else total
    assert out.shape == shape and out.dtype in (left.dtype, torch.float32)
    sizes = *shape, depth, total is not None
    if left.dtype == torch.float32:
        call(library("matmul").matmul, out, *out.stride(), left, *left.stride(), right, *right.stride(), *sizes)
        return out
    needs_fp32_sums = out.dtype != torch.float32 and depth > ONE_BLOCK
    scratch = empty(out, *shape, dtype=torch.float32) if needs_fp32_sums else out
    call(
        library("matmul_bf16").matmul,
        *_matrix_arguments(out),
        *_matrix_arguments(left),
        *_matrix_arguments(right),
        scratch,
        *sizes,
    )
    return out


def _matrix_arguments(matrix: Tensor) -> tuple[Tensor | int, ...]:
    return matrix, *matrix.stride(), matrix.itemsize
