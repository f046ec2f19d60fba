"""A layout of each 4-bit format, and random packed weights in it."""

import torch

from treadle.kernels.four_bit.layout import RowLayout, pair_up
from treadle.models.weights.formats.grid import E2M1_LEVELS, E4M3_LEVELS, E8M0_LEVELS, INT4_LEVELS, NF4_LEVELS

BYTE_LEVELS = tuple(torch.linspace(-1, 1, 256).tolist())
LAYOUTS = {
    "nf4": RowLayout(192, 64, NF4_LEVELS, torch.float16),
    "nf4 with fp32 scales": RowLayout(192, 64, NF4_LEVELS, torch.float32),
    "nested": RowLayout(64 * 300, 64, NF4_LEVELS, torch.uint8, scale_levels=BYTE_LEVELS, factors="runs"),
    "mxfp4": RowLayout(96, 32, E2M1_LEVELS, torch.uint8, scale_levels=E8M0_LEVELS),
    "nvfp4": RowLayout(48, 16, E2M1_LEVELS, torch.uint8, scale_levels=E4M3_LEVELS, factors="row"),
    "int4": RowLayout(120, 40, INT4_LEVELS, torch.bfloat16, has_zero_points=True),
}


def packed_and_values(layout, experts=3, outputs=5):
    """Return a random packed stack, and its values by the formula."""
    shape = (experts, outputs, layout.blocks)
    codes = torch.randint(16, (experts, outputs, layout.inputs), dtype=torch.uint8)
    zero_points = torch.randint(16, shape, dtype=torch.uint8) if layout.has_zero_points else None
    factors = torch.ones(shape)
    offsets = torch.zeros(shape)
    if layout.factors == "row":
        factors = torch.rand(experts, outputs, 1).expand(shape)
    if layout.factors == "runs":  # they go on from one row to the next
        factors = torch.rand(factors.numel())[torch.arange(factors.numel()) // 256].view(shape)
        offsets = torch.rand(experts, 1, 1).expand(shape)
    if layout.scale_levels:
        stored = torch.randint(110, 127, shape, dtype=torch.uint8)
        scales = torch.tensor(layout.scale_levels)[stored.long()] * factors + offsets
    else:
        stored = torch.rand(shape).to(layout.scale_dtype)
        scales = stored.float()
    levels = torch.tensor(layout.levels)
    values = levels[codes.long()].unflatten(-1, (-1, layout.block))
    if layout.has_zero_points:
        values = values - levels[zero_points.long()][..., None]
    packed = layout.pack(pair_up(codes), stored, zero_points, factors, offsets)
    return packed, (values * scales[..., None]).flatten(-2)
