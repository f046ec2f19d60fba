"""The symmetric matmul in Triton: it computes one triangle of tiles, and stores each tile twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 128
DEPTH = 64


@triton.jit
def kernel(
    left: tl.tensor,
    right: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    inner: tl.int64,
    right_row_stride: tl.int64,  # strides of `right`, which is row-major or column-major
    right_column_stride: tl.int64,
    beta: float,
    alpha: float,
    ADDS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute one tile of the lower triangle, and store it and its mirror image."""
    tiles = tl.cdiv(size, TILE)
    count = tiles * (tiles + 1) // 2
    matrix = tl.program_id(0).to(tl.int64) // count
    tile_index = tl.program_id(0) % count
    # The triangle is folded into a rectangular grid: each long row of tiles is paired with a short one.
    grid_row = tile_index // (tiles + 1)
    grid_column = tile_index % (tiles + 1)
    folded = grid_column >= tiles - grid_row
    row = tl.where(folded, grid_row, tiles - 1 - grid_row)
    column = tl.where(folded, grid_column - (tiles - grid_row), grid_column)

    rows = row * TILE + tl.arange(0, TILE)
    columns = column * TILE + tl.arange(0, TILE)
    depth = tl.arange(0, DEPTH)
    # Rows past the edge wrap around, which is cheaper than a mask. Their results are not stored.
    left_pointers = left + (matrix * size + rows[:, None] % size) * inner + depth[None, :]
    right_pointers = (
        right
        + matrix * size * inner
        + (columns[None, :] % size) * right_column_stride
        + depth[:, None] * right_row_stride
    )
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, inner, DEPTH):
        a = tl.load(left_pointers, mask=depth[None, :] < inner - start, other=0.0)
        b = tl.load(right_pointers, mask=depth[:, None] < inner - start, other=0.0)
        total = tl.dot(a, b, total)
        left_pointers += DEPTH
        right_pointers += DEPTH * right_row_stride

    offsets = (matrix * size + rows[:, None]) * size + columns[None, :]
    in_bounds = (rows[:, None] < size) & (columns[None, :] < size)
    total *= alpha
    if ADDS:
        total += beta * tl.load(addend + offsets, mask=in_bounds).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + offsets, result, mask=in_bounds)
    if row != column:
        mirrored = (matrix * size + columns[:, None]) * size + rows[None, :]
        tl.store(out + mirrored, tl.trans(result), mask=(columns[:, None] < size) & (rows[None, :] < size))


def symmetric_matmul(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """Return `beta * addend + alpha * left @ right` for a batch of symmetric results."""
    count, size, inner = left.shape
    out = left.new_empty(count, size, size)
    tiles = triton.cdiv(size, TILE)
    right = right if right.mT.is_contiguous() else right.contiguous()
    tensors = left.contiguous(), right, out if addend is None else addend.contiguous(), out
    scalars = size, inner, *right.stride()[1:], float(beta), float(alpha)
    with torch.cuda.device_of(left):
        kernel[(count * tiles * (tiles + 1) // 2,)](*tensors, *scalars, addend is not None, TILE, DEPTH, num_warps=4)
    return out
