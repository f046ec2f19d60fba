"""Codes with a scale for each rectangular block. All formats but bitsandbytes' 4-bit ones are cases of this.

value = (number(code) - zero_point) * scale * factor
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.models.weights.formats.encoding import Blocking, Encoding
from treadle.models.weights.formats.grid import E2M1_LEVELS, Blocks, int4_grid, mxfp4_grid, nvfp4_grid
from treadle.models.weights.storage import Region, Shape, TensorEntry, size_of

BlockSize = tuple[int | None, int | None]  # rows and columns that share a scale; None is all of them
PER_TENSOR: BlockSize = (None, None)
PER_CHANNEL: BlockSize = (1, None)
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)


@dataclass(frozen=True)
class Packing:
    """Several codes to a byte along the last dimension, the first in the lowest bits."""

    bits: int
    levels: tuple[float, ...]  # the number that each code stands for

    @classmethod
    def integers(cls, bits: int) -> "Packing":
        """Return the packing of signed integers that are stored with an offset, so that the least has code 0."""
        half = 2 ** (bits - 1)
        return cls(bits, tuple(float(level) for level in range(-half, half)))

    def codes(self, packed: Tensor, columns: slice) -> Tensor:
        """Return some columns of rows of bytes, with one code in each byte."""
        return self._looked_up(packed, columns, self._table.to(torch.uint8))

    def numbers(self, packed: Tensor, columns: slice) -> Tensor:
        """Return some columns of rows of bytes, as the fp32 numbers that their codes stand for."""
        return self._looked_up(packed, columns, torch.tensor(self.levels, device="cpu")[self._table])

    @functools.cached_property
    def _table(self) -> Tensor:
        """The codes in each of the 256 bytes."""
        shifts = torch.arange(0, 8, self.bits, device="cpu")
        return (torch.arange(256, device="cpu")[:, None] >> shifts) % 2**self.bits

    def _looked_up(self, packed: Tensor, columns: slice, table: Tensor) -> Tensor:
        per_byte = 8 // self.bits
        own = packed[..., columns.start // per_byte : math.ceil(columns.stop / per_byte)]
        return unpack(own, table).narrow(-1, columns.start % per_byte, columns.stop - columns.start)


E2M1 = Packing(4, E2M1_LEVELS)


@dataclass(frozen=True, eq=False)
class Scaled(Encoding):
    """A matrix, or a stack of them, as codes with a scale for each block."""

    shape: Shape
    codes: TensorEntry
    scales: TensorEntry
    block: Shape  # for each dimension, the elements that share a scale
    packing: Packing | None = None  # None if each code is stored as the number itself, in fp8 or int8
    zero_points: Callable[[], Tensor] | None = None  # returns one for each scale
    factor: Callable[[], Tensor] | None = None  # returns one for the whole tensor, or for each matrix of a stack
    groups: TensorEntry | None = None  # each column's block, if GPTQ's activation order has shuffled them

    def decode(self, region: Region) -> Tensor:
        if self.packing:
            values = self.packing.numbers(self._bytes(region), region[-1])
        else:
            values = self.codes.read(region).to(torch.float32, copy=True)
        if self.zero_points:
            values -= self._for_each_element(self._in_blocks(self.zero_points(), region).float(), region)
        return values.mul_(self._for_each_element(self._scales(region), region))

    @property
    def blocking(self) -> Blocking | None:
        *outer, width = self.block
        if not self.packing or self.packing.bits != 4 or self.groups or set(outer) != {1} or self.shape[-1] % width:
            return None
        if self.packing != E2M1:
            return int4_grid(width, self.scales.dtype, bool(self.zero_points)), -1
        if self.scales.dtype in E8M0_DTYPES:
            return mxfp4_grid(width), -1
        return (nvfp4_grid(width), -1) if self.scales.dtype == torch.float8_e4m3fn else None

    def blocks(self, region: Region) -> Blocks:
        assert self.packing is not None
        codes = self.packing.codes(self._bytes(region), region[-1])
        scales = self._scales(region)
        if self.packing == E2M1:
            scale_codes = self._in_blocks(self.scales.read(), region).view(torch.uint8)
            factors = self._factors(region).expand_as(scales)
            return Blocks(codes, scales, scale_codes=scale_codes, factors=factors, offsets=torch.zeros_like(scales))
        if not self.zero_points:
            return Blocks(codes, scales)
        zero_points = self._in_blocks(self.zero_points(), region) - self.packing.levels[0]
        return Blocks(codes, scales, zero_points.to(torch.uint8))

    def encode_fp8(self, values: Tensor) -> dict[str, Tensor]:
        """Return the fp8 codes and the fp32 scales that hold these values in this tensor's place, by key."""
        *_, rows, columns = self.block
        fp8 = torch.float8_e4m3fn
        values = values.float().cpu()
        padded = F.pad(values.abs(), (0, -self.shape[-1] % columns, 0, -self.shape[-2] % rows))
        largest = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax((-1, -3))
        scales = largest.clamp(min=1e-12) / torch.finfo(fp8).max
        codes = values / self._for_each_element(scales, tuple(slice(0, size) for size in self.shape))
        return {self.codes.key: codes.to(fp8), self.scales.key: scales}

    def _bytes(self, region: Region) -> Tensor:
        """Return the region's rows of packed codes, whole. They are mapped, so only the columns in use are read."""
        rows = self.codes.read(region[:-1]).flatten(len(region) - 1)
        return rows if rows.dtype == torch.uint8 else rows.contiguous().view(torch.uint8)

    def _scales(self, region: Region) -> Tensor:
        """Return the fp32 scales of the blocks that the region touches."""
        scales = self._in_blocks(self.scales.read(), region)
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu)
        return scales.float() * self._factors(region)

    def _factors(self, region: Region) -> Tensor:
        factors = self.factor().float() if self.factor else torch.ones((), device="cpu")
        return factors.reshape(()) if factors.numel() == 1 else factors.reshape(-1, 1, 1)[region[0]]

    def _in_blocks(self, per_block: Tensor, region: Region) -> Tensor:
        """Return the part of a tensor with one element a block that is for the blocks which the region touches."""
        touched = [
            slice(span.start // size, math.ceil(span.stop / size))
            for span, size in zip(region, self.block, strict=True)
        ]
        if self.groups:
            touched[-1] = slice(None)
        return per_block.reshape(block_counts(self.shape, self.block))[tuple(touched)]

    def _for_each_element(self, per_block: Tensor, region: Region) -> Tensor:
        """Repeat the result of `_in_blocks`, so that it broadcasts to the region."""
        for dim, (span, length) in enumerate(zip(region, size_of(region), strict=True)):
            size = self.block[dim]
            if self.groups and dim == len(region) - 1:
                per_block = per_block.index_select(dim, self.groups.read((span,)).long())
            elif size > 1 and per_block.shape[dim] > 1:
                per_block = per_block.repeat_interleave(size, dim).narrow(dim, span.start % size, length)
        return per_block


def unpack(packed: Tensor, table: Tensor) -> Tensor:
    """Replace each byte with its row of `table`, which is [256, codes in a byte]."""
    # Looking a row up as one wide integer is several times faster.
    wide = {2: torch.int16, 4: torch.int32, 8: torch.int64}.get(table[0].nbytes)
    rows = table.view(wide).flatten() if wide else table
    return rows.index_select(0, packed.int().flatten()).view(table.dtype).view(*packed.shape[:-1], -1)


def block_counts(shape: Shape, block: Shape) -> Shape:
    """Return the number of blocks along each dimension. The last may be short."""
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))


def matching_block(shape: Shape, scales: Shape, candidates: Iterable[BlockSize]) -> Shape | None:
    """Return the first of the block sizes with which a tensor has scales of this shape, apart from dimensions of 1."""
    if len(shape) < 2 or not all(shape):
        return None
    for rows, columns in candidates:
        matrix = (rows or shape[-2], columns or shape[-1])
        for block in ((1,) * (len(shape) - 2) + matrix, shape[:-2] + matrix):  # a whole stack may share one scale
            if [count for count in block_counts(shape, block) if count != 1] == [size for size in scales if size != 1]:
                return block
    return None
