"""The native back end that decodes 4-bit weights. Its source is `kernels/cpu/four_bit.c`."""

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.four_bit.layout import RowLayout, table_on


def decode(packed: Tensor, layout: RowLayout, blocks: slice, dtype: torch.dtype, ends: Tensor | None) -> Tensor:
    """Decode these blocks of each row to bf16 or fp32."""
    rows = packed.flatten(0, 1)
    sections = layout.sections(rows)
    levels = table_on(layout.levels, packed.device)
    scales = layout.scales_of(sections, blocks).contiguous()
    zeros = levels[sections.zero_points[:, blocks].int()].contiguous() if layout.has_zero_points else scales
    codes = sections.codes[:, blocks.start * layout.block // 2 :]
    decoded = packed.new_empty(*packed.shape[:2], scales.shape[1] * layout.block, dtype=dtype)
    kernels = library("four_bit", "BF16") if dtype == torch.bfloat16 else library("four_bit")
    sizes = len(rows), rows.stride(0), scales.shape[1], layout.block, int(layout.has_zero_points)
    call(kernels.decode, codes, scales, zeros, levels, decoded, *sizes)
    return decoded
