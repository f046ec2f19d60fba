"""RMSNorm, SwiGLU and RoPE in Triton, each in one pass over its tensors.

They compute in fp32 and overwrite no input.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.triton import launch

TILE = 4096  # elements that a program handles at a time, unless one row has more
PARTS = 512  # partial sums of a norm weight's gradient, which are added afterwards in a deterministic order


@triton.jit
def norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    eps: float,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Normalise one tile of rows."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    offsets = rows * width + columns
    in_bounds = (rows < count) & (columns < width)
    values = tl.load(x + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    scale = tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)
    tl.store(out + offsets, values * inverse_rms * scale, mask=in_bounds)


@triton.jit
def norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    count: tl.int64,
    width: tl.int64,
    eps: float,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Compute the input's gradient for some tiles of rows, and one partial sum of the weight's gradient."""
    part = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED)[None, :]
    scale = tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(part * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        offsets = rows * width + columns
        in_bounds = (rows < count) & (columns < width)
        values = tl.load(x + offsets, mask=in_bounds, other=0.0).to(tl.float32)
        grad_out = tl.load(grad + offsets, mask=in_bounds, other=0.0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
        normed = values * inverse_rms
        projection = tl.sum(grad_out * scale * normed, 1)[:, None] / width
        tl.store(grad_x + offsets, (grad_out * scale - normed * projection) * inverse_rms, mask=in_bounds)
        total += grad_out * normed
    tl.store(partial_sums + part * width + columns, tl.sum(total, 0)[None, :], mask=columns < width)


@triton.jit
def swiglu_forward(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: tl.int64, TILE: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    u = tl.load(up + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    tl.store(out + offsets, g * tl.sigmoid(g) * u, mask=offsets < count)


@triton.jit
def swiglu_backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    u = tl.load(up + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    grad_out = tl.load(grad + offsets, mask=offsets < count, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    tl.store(grad_gate + offsets, grad_out * u * sigmoid * (1 + g * (1 - sigmoid)), mask=offsets < count)
    tl.store(grad_up + offsets, grad_out * g * sigmoid, mask=offsets < count)


@triton.jit
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    heads: tl.int64,
    sign: float,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,  # half of the rotary size
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Apply the rotary embedding to one tile of heads. A `sign` of -1 gives the opposite rotation."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    offsets = rows * SIZE + columns
    angles = rows // heads * (2 * HALF) + columns
    in_bounds = (rows < count) & (columns < HALF)
    a = tl.load(x + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    b = tl.load(x + offsets + HALF, mask=in_bounds, other=0.0).to(tl.float32)
    c = tl.load(cos + angles, mask=in_bounds, other=0.0).to(tl.float32)
    s = tl.load(sin + angles, mask=in_bounds, other=0.0).to(tl.float32) * sign
    tl.store(out + offsets, a * c - b * s, mask=in_bounds)
    tl.store(out + offsets + HALF, b * c + a * s, mask=in_bounds)


def _tile_shape(width: int) -> tuple[int, int]:
    """Return the rows in a tile, and the width rounded up to a power of two."""
    padded = triton.next_power_of_2(width)
    return max(1, TILE // padded), padded


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        count = x.numel() // len(weight)
        tile_rows, padded = _tile_shape(len(weight))
        ctx.save_for_backward(x, weight)
        ctx.sizes = (count, len(weight), eps, tile_rows, padded)
        ctx.tiles = triton.cdiv(count, tile_rows)
        launch(norm_forward, (ctx.tiles,), x, weight, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        partial_sums = x.new_empty(min(ctx.tiles, PARTS), len(weight), dtype=torch.float32)
        launch(norm_backward, (len(partial_sums),), x, weight, grad.contiguous(), grad_x, partial_sums, *ctx.sizes)
        return grad_x, partial_sums.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = torch.empty_like(up)
        launch(swiglu_forward, (triton.cdiv(up.numel(), TILE),), gate, up, out, up.numel(), TILE)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        launch(swiglu_backward, (triton.cdiv(up.numel(), TILE),), gate, up, grad.contiguous(), *grads, up.numel(), TILE)
        return grads


class _Rope(torch.autograd.Function):
    """The rotary embedding. Its backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        x = x.contiguous()
        tokens, heads, size = x.shape
        half = cos.shape[1] // 2
        out = torch.empty_like(x) if size == 2 * half else x.clone()
        tile_rows, padded = _tile_shape(half)
        grid = (triton.cdiv(tokens * heads, tile_rows),)
        launch(rotate, grid, x, cos, sin, out, tokens * heads, heads, sign, size, half, tile_rows, padded)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rope.apply(grad, *ctx.saved_tensors, -ctx.sign), None, None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _RmsNorm.apply(x.contiguous(), weight, float(eps))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate.contiguous(), up.contiguous())


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos = cos.contiguous()
    sin = sin.contiguous()
    return _Rope.apply(query, cos, sin, 1.0), _Rope.apply(key, cos, sin, 1.0)
