"""Updates of bf16 weights and 8-bit state in Triton. Each reads and writes every tensor once.

A program takes `BLOCKS` blocks of 64 elements of a row, which are also the blocks that share a scale in 8-bit state.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels import rounding_noise
from treadle.kernels.triton import launch

BLOCK = tl.constexpr(64)
BLOCKS = 32
SPREAD = tl.constexpr(rounding_noise.SPREAD)
FIRST_MULTIPLIER = tl.constexpr(rounding_noise.FIRST_MULTIPLIER)
SECOND_MULTIPLIER = tl.constexpr(rounding_noise.SECOND_MULTIPLIER)
# Triton would otherwise compile a kernel again whenever one of these is 1, or a multiple of 16.
UNSPECIALISED = ["rows", "key", "first_row", "first_column", "part_rows", "whole_rows"]


@triton.jit
def _locate(columns: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the index and the row of each of this program's blocks, [BLOCKS, 1], and their columns, [BLOCKS, 64]."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    blocks_in_row = (columns + BLOCK - 1) // BLOCK
    row = block // blocks_in_row
    return block, row, (block - row * blocks_in_row) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER
    return (x ^ (x >> 13)) * SECOND_MULTIPLIER


@triton.jit
def _round(
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    key: tl.tensor,
    part_rows: tl.tensor,
    whole_rows: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
) -> tl.tensor:
    """Round fp32 values to bf16 with the bits that `rounding_noise.RoundingNoise` gives them."""
    whole_row = first_row + row // part_rows * whole_rows + row % part_rows
    row_key = _mix(whole_row.to(tl.uint32) * SPREAD + key.to(tl.uint32))
    noise = _mix(row_key + (first_column + column).to(tl.uint32) * SPREAD) >> 16
    bits = (values.to(tl.uint32, bitcast=True) + noise) >> 16
    bits = tl.where(values != values, 0x7FC0, bits)  # a carry could turn a NaN into a zero
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _load(
    state: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    block_mask: tl.tensor,
    QUANTISED: tl.constexpr,
) -> tl.tensor:
    """Load a moment in fp32."""
    values = tl.load(state + offsets, mask, other=0)
    if QUANTISED:
        values = tl.load(table + values.to(tl.int32)) * tl.load(scales + block, block_mask, other=0)
    return values


@triton.jit
def _store(
    values: tl.tensor,
    LOWEST_CODE: tl.constexpr,
    state: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    offsets: tl.tensor,
    block: tl.tensor,
    mask: tl.tensor,
    block_mask: tl.tensor,
    QUANTISED: tl.constexpr,
) -> None:
    """Store a moment: as it is, or as each block's largest magnitude and the nearest of the table's 256 fractions."""
    if QUANTISED:
        scale = tl.max(tl.abs(values), 1, keep_dims=True)
        fraction = values / tl.maximum(scale, 1e-37)
        code = tl.zeros(values.shape, tl.int32)
        for level in tl.static_range(8):  # a binary search for the last entry that is not above the fraction
            higher = code + (128 >> level)
            code = tl.where(tl.load(table + higher) <= fraction, higher, code)
        above = tl.minimum(code + 1, 255)
        midpoint = (tl.load(table + code) + tl.load(table + above)) * 0.5
        code = tl.maximum(tl.where(fraction > midpoint, above, code), LOWEST_CODE)
        tl.store(state + offsets, code.to(tl.uint8), mask)
        tl.store(scales + block, scale, block_mask)
    else:
        tl.store(state + offsets, values, mask)


@triton.jit(do_not_specialize=UNSPECIALISED)
def adamw_kernel(
    weight: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_scales: tl.tensor,
    exp_avg_table: tl.tensor,
    exp_avg_sq: tl.tensor,
    exp_avg_sq_scales: tl.tensor,
    exp_avg_sq_table: tl.tensor,
    keep: float,  # 1 - lr * weight_decay
    step_size: float,  # lr / (1 - beta1^step)
    root_correction: float,  # 1 / sqrt(1 - beta2^step)
    one_minus_beta1: float,
    beta2: float,
    one_minus_beta2: float,
    eps: float,
    rows: tl.int64,
    columns: tl.int64,
    key: tl.int64,
    first_row: tl.int64,
    first_column: tl.int64,
    part_rows: tl.int64,
    whole_rows: tl.int64,
    QUANTISED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    block, row, column = _locate(columns, BLOCKS)
    offsets = row * columns + column
    block_mask = row < rows
    mask = block_mask & (column < columns)

    g = tl.load(grad + offsets, mask, other=0).to(tl.float32)
    m = _load(exp_avg, exp_avg_scales, exp_avg_table, offsets, block, mask, block_mask, QUANTISED)
    v = _load(exp_avg_sq, exp_avg_sq_scales, exp_avg_sq_table, offsets, block, mask, block_mask, QUANTISED)
    m += one_minus_beta1 * (g - m)
    v = beta2 * v + one_minus_beta2 * g * g
    _store(m, 0, exp_avg, exp_avg_scales, exp_avg_table, offsets, block, mask, block_mask, QUANTISED)
    # The second moment's code 0 stands for zero, by which a later update would divide.
    _store(v, 1, exp_avg_sq, exp_avg_sq_scales, exp_avg_sq_table, offsets, block, mask, block_mask, QUANTISED)

    w = tl.load(weight + offsets, mask, other=0).to(tl.float32)
    w = keep * w - step_size * m / (tl.sqrt(v) * root_correction + eps)
    if weight.dtype.element_ty == tl.bfloat16:
        tl.store(weight + offsets, _round(w, row, column, key, part_rows, whole_rows, first_row, first_column), mask)
    else:
        tl.store(weight + offsets, w, mask)


@triton.jit(do_not_specialize=UNSPECIALISED)
def addcmul_kernel(
    matrix: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    factor_row_stride: tl.int64,
    factor_column_stride: tl.int64,
    alpha: float,
    keep: float,
    rows: tl.int64,
    columns: tl.int64,
    key: tl.int64,
    first_row: tl.int64,
    first_column: tl.int64,
    part_rows: tl.int64,
    whole_rows: tl.int64,
    BLOCKS: tl.constexpr,
) -> None:
    _, row, column = _locate(columns, BLOCKS)
    offsets = row * columns + column
    mask = (row < rows) & (column < columns)

    factor = tl.load(factors + row * factor_row_stride + column * factor_column_stride, mask, other=0)
    addend = alpha * factor * tl.load(values + offsets, mask, other=0).to(tl.float32)
    exact = keep * tl.load(matrix + offsets, mask, other=0).to(tl.float32) + addend
    tl.store(matrix + offsets, _round(exact, row, column, key, part_rows, whole_rows, first_row, first_column), mask)


def adamw(
    weight: Tensor,
    grad: Tensor,
    exp_avg: tuple[Tensor, Tensor, Tensor],
    exp_avg_sq: tuple[Tensor, Tensor, Tensor],
    noise: rounding_noise.RoundingNoise,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
) -> None:
    """Apply AdamW's update number `step` to a contiguous matrix in bf16 or fp32.

    A moment is its 8-bit codes, their scales and their table. For one in fp32, only the first of the three is read.
    """
    beta1, beta2 = betas
    keep = 1 - lr * weight_decay
    step_size = lr / (1 - beta1**step)
    root_correction = 1 / math.sqrt(1 - beta2**step)
    scalars = map(float, (keep, step_size, root_correction, 1 - beta1, beta2, 1 - beta2, eps))
    quantised = exp_avg[0].dtype == torch.uint8
    tensors = weight, grad, *exp_avg, *exp_avg_sq
    launch(adamw_kernel, _grid(weight), *tensors, *scalars, *_place(weight, noise), quantised, BLOCKS)


def addcmul(
    matrix: Tensor, values: Tensor, factors: Tensor, alpha: float, keep: float, noise: rounding_noise.RoundingNoise
) -> None:
    """Set a contiguous bf16 matrix to `keep * matrix + alpha * factors * values`."""
    scalars = *factors.stride(), float(alpha), float(keep)
    launch(addcmul_kernel, _grid(matrix), matrix, values, factors, *scalars, *_place(matrix, noise), BLOCKS)


def _grid(matrix: Tensor) -> tuple[int]:
    rows, columns = matrix.shape
    return (triton.cdiv(rows * triton.cdiv(columns, BLOCK.value), BLOCKS),)


def _place(matrix: Tensor, noise: rounding_noise.RoundingNoise) -> tuple[int, ...]:
    """Return the kernels' arguments from `rows` to `whole_rows`."""
    return *matrix.shape, noise.key, noise.first_row, noise.first_column, noise.part_rows, noise.whole_rows
