"""Filling a packed weight: with the codes and scales that its files hold, or by quantising its values to NF4."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.four_bit.decoding import backend_of, choose_backend
from treadle.kernels.four_bit.layout import RowLayout, pair_up
from treadle.models.weights.formats.grid import Blocks
from treadle.models.weights.four_bit.selection import PackedWeight
from treadle.models.weights.storage import Shape
from treadle.runtime.errors import InputError
from treadle.runtime.extras import import_bitsandbytes, require

BAND = 2**24  # weights that are read at once, unless one expert has more

# Both take a region as the stock model has it. The first fills a tensor from an offset on.
ReadValues = Callable[[Tensor, Shape], object]
ReadBlocks = Callable[[Shape, Shape], Blocks]


def fill_packed(
    target: Tensor, offset: Shape, weight: PackedWeight, read_values: ReadValues, read_blocks: ReadBlocks
) -> None:
    """Fill a rank's shard of a packed weight, which starts at `offset` in the whole."""
    if not target.numel():
        return
    layout = _layout_of_shard(weight.layout, target.shape[-1])
    first_input = offset[-1] // layout.row_bytes * layout.inputs
    for band in _bands(target, layout):
        part = target[band]
        start = (offset[0] + band.start, *offset[1:-1], first_input)
        size = (*part.shape[:-1], layout.inputs)
        if weight.stored_as:
            part.copy_(_stored_rows(weight, layout, start, size, read_blocks))
        else:
            values = part.new_empty(_as_in_model(weight, size), dtype=torch.float32)
            read_values(values, _as_in_model(weight, start))
            part.copy_(quantise(values.mT if weight.transposed else values, layout))


def quantise(values: Tensor, layout: RowLayout) -> Tensor:
    """Return rows of weights as packed rows of NF4. The result for a block depends on that block alone."""
    require("bitsandbytes", "lora.quantize")
    import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(values.float().contiguous(), blocksize=layout.block, quant_type="nf4")
    rows = values.shape[:-1]
    return layout.pack(codes.view(*rows, -1), state.absmax.view(*rows, -1))


def rounded(rows: Tensor, offset: Shape, weight: PackedWeight, read_values: ReadValues) -> Tensor:
    """Return whole rows of a weight, from `offset` on, as they are after quantising, in fp32.

    The blocks of a transposed weight run down its columns, so the rest of a block that these rows cut is read too.
    """
    block = weight.layout.block
    count = rows.shape[-2]
    skipped = offset[-2] % block
    if not weight.transposed or not (skipped or count % block):
        return _rounded_blocks(rows, weight)
    height = math.ceil((skipped + count) / block) * block
    stacked = (1,) * (len(offset) - rows.ndim)
    blocks = torch.empty(*stacked, *rows.shape[:-2], height, rows.shape[-1])
    read_values(blocks, (*offset[:-2], offset[-2] - skipped, offset[-1]))
    return _rounded_blocks(blocks, weight).narrow(-2, skipped, count).reshape(rows.shape)


def _rounded_blocks(values: Tensor, weight: PackedWeight) -> Tensor:
    """Quantise and decode whole blocks of a weight, which are laid out as the stock model has them."""
    rows = values.mT if weight.transposed else values
    layout = replace(weight.layout, inputs=rows.shape[-1])
    packed = quantise(rows, layout).view(1, -1, layout.row_bytes)
    decode = backend_of(choose_backend(layout, packed.device, torch.float32))
    decoded = decode(packed, layout, slice(0, layout.blocks), torch.float32, None).view(rows.shape)
    return decoded.mT.contiguous() if weight.transposed else decoded


def _stored_rows(weight: PackedWeight, layout: RowLayout, start: Shape, size: Shape, read: ReadBlocks) -> Tensor:
    """Pack a region of the stored codes and scales, given with its inputs last. No value changes."""
    assert weight.stored_as is not None
    stored_block = weight.stored_as.block
    skipped = start[-1] % stored_block  # a stored block may be longer than the layout's
    width = math.ceil((skipped + layout.inputs) / stored_block) * stored_block
    whole_start = (*start[:-1], start[-1] - skipped)
    blocks = read(_as_in_model(weight, whole_start), _as_in_model(weight, (*size[:-1], width)))

    def for_each_block(values: Any) -> Any:
        if values is None:  # the grid has no such part
            return None
        repeated = values.repeat_interleave(stored_block // layout.block, dim=-1)
        return repeated.narrow(-1, skipped // layout.block, layout.blocks)

    codes = pair_up(blocks.codes.narrow(-1, skipped, layout.inputs))
    scales = for_each_block(blocks.scale_codes if layout.scale_levels else blocks.scales)
    packed = layout.pack(codes, scales, *map(for_each_block, (blocks.zero_points, blocks.factors, blocks.offsets)))
    held = layout.scales_of(layout.sections(packed), slice(0, layout.blocks))
    if not held.isclose(for_each_block(blocks.scales), rtol=0, atol=0, equal_nan=True).all():
        raise InputError(
            f"model.name: its {weight.kind} scales are quantised in a way that treadle cannot hold in 4 bits. "
            "Name the unquantised model, and set lora.quantize"
        )
    return packed


def _layout_of_shard(whole: RowLayout, row_bytes: int) -> RowLayout:
    """Return the layout of a shard with rows of this length: the whole weight's, unless its inputs are split."""
    splits = (whole.split(parts) for parts in range(1, whole.blocks + 1) if whole.blocks % parts == 0)
    return next(layout for layout in splits if layout.row_bytes == row_bytes)


def _bands(target: Tensor, layout: RowLayout) -> Iterator[slice]:
    """Yield runs of a matrix's rows, or of a stack's experts."""
    step = max(1, BAND // (target.shape[1:-1].numel() * layout.inputs))
    for start in range(0, len(target), step):
        yield slice(start, start + step)


def _as_in_model(weight: PackedWeight, dims: Shape) -> Shape:
    """Put an offset or a size, which has the inputs last, in the stock model's order."""
    return (*dims[:-2], dims[-1], dims[-2]) if weight.transposed else dims
