"""The symmetric product: one triangle of tiles is computed, and each tile is stored twice."""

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
    size: int,
    inner: int,
    right_down: int,  # its strides; each matrix is dense, by rows or by columns
    right_across: int,
    beta: float,
    alpha: float,
    ADDS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tiles = tl.cdiv(size, TILE)
    count = tiles * (tiles + 1) // 2
    matrix = (tl.program_id(0) // count).to(tl.int64)
    place = tl.program_id(0) % count
    # The triangle is folded into a rectangle: a short row of tiles is followed by the long one that makes it up.
    down = place // (tiles + 1)
    across = place % (tiles + 1)
    folded = across >= tiles - down
    row = tl.where(folded, down, tiles - 1 - down)
    column = tl.where(folded, across - (tiles - down), across)

    rows = row * TILE + tl.arange(0, TILE)
    columns = column * TILE + tl.arange(0, TILE)
    depth = tl.arange(0, DEPTH)
    # Rows past the edge wrap round, which is cheaper than a mask; their results are not stored.
    lefts = left + (matrix * size + rows[:, None] % size) * inner + depth[None, :]
    rights = right + matrix * size * inner + (columns[None, :] % size) * right_across + depth[:, None] * right_down
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, inner, DEPTH):
        a = tl.load(lefts, mask=depth[None, :] < inner - start, other=0.0)
        b = tl.load(rights, mask=depth[:, None] < inner - start, other=0.0)
        total = tl.dot(a, b, total)
        lefts += DEPTH
        rights += DEPTH * right_down

    places = (matrix * size + rows[:, None]) * size + columns[None, :]
    inside = (rows[:, None] < size) & (columns[None, :] < size)
    total *= alpha
    if ADDS:
        total += beta * tl.load(addend + places, mask=inside).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + places, result, mask=inside)
    if row != column:
        mirrored = (matrix * size + columns[:, None]) * size + rows[None, :]
        tl.store(out + mirrored, tl.trans(result), mask=(columns[:, None] < size) & (rows[None, :] < size))


def product(left: Tensor, right: Tensor, addend: Tensor | None = None, beta: float = 1, alpha: float = 1) -> Tensor:
    count, size, inner = left.shape
    out = left.new_empty(count, size, size)
    tiles = triton.cdiv(size, TILE)
    right = right if right.mT.is_contiguous() else right.contiguous()
    tensors = left.contiguous(), right, out if addend is None else addend.contiguous(), out
    numbers = size, inner, *right.stride()[1:], float(beta), float(alpha)
    with torch.cuda.device_of(left):
        kernel[(count * tiles * (tiles + 1) // 2,)](*tensors, *numbers, addend is not None, TILE, DEPTH, num_warps=4)
    return out
