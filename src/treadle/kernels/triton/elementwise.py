"""RMSNorm, SwiGLU and RoPE, each in one pass over its tensors. They compute in fp32, and write over no input."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.triton import launch

TILE = 4096  # elements that a program takes at a time, unless one row has more
PARTS = 512  # of a norm weight's gradient. They are added up afterwards, in a fixed order


@triton.jit
def norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    eps: float,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    places = rows * width + columns
    inside = (rows < count) & (columns < width)
    values = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
    scale = tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)
    tl.store(out + places, values * inverse * scale, mask=inside)


@triton.jit
def norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    of_x: tl.tensor,
    parts: tl.tensor,
    count: int,
    width: int,
    eps: float,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    columns = tl.arange(0, PADDED)[None, :]
    scale = tl.load(weight + columns, mask=columns < width, other=0.0).to(tl.float32)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(part * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places = rows * width + columns
        inside = (rows < count) & (columns < width)
        values = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
        outer = tl.load(grad + places, mask=inside, other=0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width + eps)
        unit = values * inverse
        along = tl.sum(outer * scale * unit, 1)[:, None] / width
        tl.store(of_x + places, (outer * scale - unit * along) * inverse, mask=inside)
        total += outer * unit
    tl.store(parts + part * width + columns, tl.sum(total, 0)[None, :], mask=columns < width)


@triton.jit
def swiglu_forward(gate: tl.tensor, up: tl.tensor, out: tl.tensor, count: int, TILE: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + places, mask=places < count, other=0.0).to(tl.float32)
    u = tl.load(up + places, mask=places < count, other=0.0).to(tl.float32)
    tl.store(out + places, g * tl.sigmoid(g) * u, mask=places < count)


@triton.jit
def swiglu_backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad: tl.tensor,
    of_gate: tl.tensor,
    of_up: tl.tensor,
    count: int,
    TILE: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    g = tl.load(gate + places, mask=places < count, other=0.0).to(tl.float32)
    u = tl.load(up + places, mask=places < count, other=0.0).to(tl.float32)
    outer = tl.load(grad + places, mask=places < count, other=0.0).to(tl.float32)
    share = tl.sigmoid(g)
    tl.store(of_gate + places, outer * u * share * (1 + g * (1 - share)), mask=places < count)
    tl.store(of_up + places, outer * g * share, mask=places < count)


@triton.jit
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: int,
    heads: int,
    sign: float,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,  # of the part of a head that turns
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    places = rows * SIZE + columns
    angles = rows // heads * (2 * HALF) + columns
    inside = (rows < count) & (columns < HALF)
    a = tl.load(x + places, mask=inside, other=0.0).to(tl.float32)
    b = tl.load(x + places + HALF, mask=inside, other=0.0).to(tl.float32)
    c = tl.load(cos + angles, mask=inside, other=0.0).to(tl.float32)
    s = tl.load(sin + angles, mask=inside, other=0.0).to(tl.float32) * sign
    tl.store(out + places, a * c - b * s, mask=inside)
    tl.store(out + places + HALF, b * c + a * s, mask=inside)


def _tile(width: int) -> tuple[int, int]:
    padded = triton.next_power_of_2(width)
    return max(1, TILE // padded), padded


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        count = x.numel() // len(weight)
        tile = _tile(len(weight))
        ctx.save_for_backward(x, weight)
        ctx.sizes = (count, len(weight), eps, *tile)
        ctx.tiles = triton.cdiv(count, tile[0])
        launch(norm_forward, (ctx.tiles,), x, weight, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        of_x = torch.empty_like(x)
        parts = x.new_empty(min(ctx.tiles, PARTS), len(weight), dtype=torch.float32)
        launch(norm_backward, (len(parts),), x, weight, grad.contiguous(), of_x, parts, *ctx.sizes)
        return of_x, parts.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        launch(
            swiglu_forward, (triton.cdiv(up.numel(), TILE),), gate, up, out := torch.empty_like(up), up.numel(), TILE
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        launch(swiglu_backward, (triton.cdiv(up.numel(), TILE),), gate, up, grad.contiguous(), *grads, up.numel(), TILE)
        return grads


class _Rope(torch.autograd.Function):
    """The backward pass is the same turn, the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign, x, (tokens, heads, size), half = sign, x.contiguous(), x.shape, cos.shape[1] // 2
        out = torch.empty_like(x) if size == 2 * half else x.clone()
        tile = _tile(half)
        grid = (triton.cdiv(tokens * heads, tile[0]),)
        launch(rotate, grid, x, cos, sin, out, tokens * heads, heads, sign, size, half, *tile)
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
