"""Decoding 4-bit weights in Triton: one launch reads the packed rows, scales included, and writes the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.kernels.four_bit.layout import FACTOR_RUN, RowLayout, table_on

TILE_BYTES = 2048  # of codes, for one program


@triton.jit
def decode_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    factors: tl.tensor,
    levels: tl.tensor,
    scale_levels: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    expert_bytes: tl.int64,  # the strides of the packed stack
    row_bytes: tl.int64,
    rows: tl.int64,  # of one expert
    first_block: tl.int64,
    BLOCKS: tl.constexpr,  # that are decoded of each row
    PAIRS: tl.constexpr,  # the bytes of a block's codes
    PADDED_PAIRS: tl.constexpr,
    TILE: tl.constexpr,  # blocks
    SCALE_BYTES: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    FACTORS: tl.constexpr,
    FACTOR_RUN: tl.constexpr,
    SKIPS_IDLE: tl.constexpr,
) -> None:
    """Decode `TILE` blocks of one expert."""
    expert = tl.program_id(1).to(tl.int64)
    if SKIPS_IDLE:  # noqa: SIM102 (this one is decided as the kernel is compiled)
        if tl.load(ends + expert) == tl.load(ends + expert - 1, mask=expert > 0, other=0):
            return
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    in_bounds = index < rows * BLOCKS
    row_start = expert * expert_bytes + index // BLOCKS * row_bytes
    block = first_block + index % BLOCKS

    stored = tl.load(scales + row_start // SCALE_BYTES + block, mask=in_bounds, other=0)
    if SCALE_BYTES == 1:  # noqa: SIM108 (only one branch may be compiled)
        scale = tl.load(scale_levels + stored.to(tl.int32))
    else:
        scale = stored.to(tl.float32)
    row_factors = factors + row_start // 4
    if FACTORS == "row":
        scale *= tl.load(row_factors, mask=in_bounds, other=0)
    if FACTORS == "runs":
        run = (tl.load(row_factors, mask=in_bounds, other=0).to(tl.int64) + block) // FACTOR_RUN
        scale *= tl.load(row_factors + 2 + run, mask=in_bounds, other=0)
        scale += tl.load(row_factors + 1, mask=in_bounds, other=0)

    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    first_byte = (row_start + block * PAIRS)[:, None]
    byte = tl.load(codes + first_byte + pair, mask=in_bounds[:, None] & (pair < PAIRS), other=0).to(tl.int32)
    values = tl.interleave(tl.load(levels + (byte >> 4)), tl.load(levels + (byte & 15)))
    if HAS_ZERO_POINTS:
        zero_point = tl.load(zero_points + row_start + block, mask=in_bounds, other=0)
        values -= tl.load(levels + zero_point.to(tl.int32))[:, None]
    values *= scale[:, None]

    column = tl.arange(0, 2 * PADDED_PAIRS)[None, :]
    first_weight = ((expert * rows * BLOCKS + index) * (2 * PAIRS))[:, None]
    mask = in_bounds[:, None] & (column < 2 * PAIRS)
    tl.store(out + first_weight + column, values.to(out.dtype.element_ty), mask=mask)


def decode(packed: Tensor, layout: RowLayout, blocks: slice, dtype: torch.dtype, ends: Tensor | None) -> Tensor:
    """Decode these blocks of each row. With `ends`, an expert that has no tokens is left unwritten."""
    experts, rows, _ = packed.shape
    count = blocks.stop - blocks.start
    out = packed.new_empty(experts, rows, count * layout.block, dtype=dtype)
    sections = layout.sections(packed)
    levels = table_on(layout.levels, packed.device)
    padded_pairs = triton.next_power_of_2(layout.block // 2)
    tile = max(1, TILE_BYTES // padded_pairs)
    # What the layout lacks is never read, but it needs an address.
    with torch.cuda.device_of(packed):
        decode_kernel[(triton.cdiv(rows * count, tile), experts)](
            sections.codes,
            sections.scales,
            sections.zero_points if layout.has_zero_points else levels,
            sections.factors if layout.factors != "none" else levels,
            levels,
            table_on(layout.scale_levels, packed.device) if layout.scale_levels else levels,
            levels if ends is None else ends,
            out,
            packed.stride(0),
            packed.stride(1),
            rows,
            blocks.start,
            count,
            layout.block // 2,
            padded_pairs,
            tile,
            layout.scale_dtype.itemsize,
            layout.has_zero_points,
            layout.factors,
            FACTOR_RUN,
            ends is not None,
            num_warps=4,
            enable_fp_fusion=False,  # a fused multiply-add would round a scale otherwise than bitsandbytes does
        )
    return out
