"""How a row of 4-bit weights lies in memory.

    weight = (levels[code] - levels[zero point]) * scale

A block is a run of a row's weights that share a scale and a zero point. A packed row holds all that decoding it needs,
so FSDP and expert parallelism split a packed weight like any other. It must stay `uint8`: as 16-bit floats some of its
bytes would be NaNs, which CUDA's copies do not keep bit for bit.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

FACTOR_RUN = 256  # the blocks that share a factor in bitsandbytes' double quantisation


class Sections(NamedTuple):
    """Views of the parts of packed rows, in the order in which they lie. A part that a layout lacks is empty."""

    codes: Tensor  # [..., inputs / 2], two in a byte, the first in the high half
    scales: Tensor  # [..., blocks]
    zero_points: Tensor  # [..., blocks]
    factors: Tensor  # fp32, as `RowLayout.factors` describes


@dataclass(frozen=True)
class RowLayout:
    """The layout of the packed rows of one matrix, or of one stack of matrices.

    A `scale_dtype` of uint8 means that a scale is a code too, for one of `scale_levels`. `factors` then says what else
    it takes:

        "none":  scale = scale_levels[byte]
        "row":   scale = scale_levels[byte] * factor
        "runs":  scale = scale_levels[byte] * factors[(phase + block) // FACTOR_RUN] + offset

    With "runs" a row has its phase, its offset, and then the factor of each run that it may touch.
    """

    inputs: int  # weights in a row
    block: int
    levels: tuple[float, ...]
    scale_dtype: torch.dtype
    has_zero_points: bool = False
    scale_levels: tuple[float, ...] = ()
    factors: Literal["none", "row", "runs"] = "none"

    @property
    def blocks(self) -> int:
        """The number of blocks in a row."""
        return self.inputs // self.block

    @property
    def row_bytes(self) -> int:
        """The length of a packed row. It keeps the sections of the next row aligned."""
        alignment = max(dtype.itemsize for _, dtype in self._spans)
        return _round_up(self._spans[-1][0].stop, alignment)

    def split(self, parts: int) -> Self:
        """Return the layout of one of `parts` equal parts of each row."""
        return replace(self, inputs=self.inputs // parts)

    def sections(self, packed: Tensor) -> Sections:
        """Return views of the parts of these rows."""
        return Sections(*(packed[..., span].view(dtype) for span, dtype in self._spans))

    def pack(
        self,
        codes: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        factors: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """Return packed rows. `codes` has two in a byte, and the others have a value for each block."""
        packed = codes.new_zeros(*codes.shape[:-1], self.row_bytes)
        sections = self.sections(packed)
        sections.codes.copy_(codes)
        sections.scales.copy_(scales)
        if zero_points is not None:
            sections.zero_points.copy_(zero_points)
        if self.factors == "row":
            assert factors is not None
            sections.factors.copy_(factors[..., :1])
        elif self.factors == "runs":
            assert factors is not None and offsets is not None
            sections.factors.copy_(self._runs_of(factors, offsets))
        return packed

    def scales_of(self, sections: Sections, blocks: slice) -> Tensor:
        """Return the scales of these blocks of each row, in fp32."""
        stored = sections.scales[..., blocks]
        if not self.scale_levels:
            return stored.float()
        scales = table_on(self.scale_levels, stored.device)[stored.int()]
        if self.factors == "none":
            return scales
        if self.factors == "row":
            return scales * sections.factors
        phases, offsets, factors = sections.factors.tensor_split([1, 2], dim=-1)
        runs = (phases.long() + torch.arange(blocks.start, blocks.stop, device=stored.device)) // FACTOR_RUN
        return scales * factors.gather(-1, runs) + offsets

    @property
    def _run_count(self) -> int:
        """The most runs of factors that a row can touch."""
        return math.ceil((self.blocks - 1) / FACTOR_RUN) + 1

    def _runs_of(self, factors: Tensor, offsets: Tensor) -> Tensor:
        """Return each row's phase, offset and factors. A row begins anywhere in a run, which its phase records."""
        first_change = (factors != factors[..., :1]).byte().argmax(-1, keepdim=True)  # 0 if there is none
        phases = -first_change % FACTOR_RUN
        starts = torch.arange(self._run_count, device=factors.device) * FACTOR_RUN - phases
        return torch.cat([phases.float(), offsets[..., :1], factors.gather(-1, starts.clamp(0, self.blocks - 1))], -1)

    @functools.cached_property
    def _spans(self) -> list[tuple[slice, torch.dtype]]:
        """The bytes and the dtype of each of the `Sections`."""
        factor_count = {"none": 0, "row": 1, "runs": 2 + self._run_count}[self.factors]
        contents = [
            (self.inputs // 2, torch.uint8),
            (self.blocks, self.scale_dtype),
            (self.blocks if self.has_zero_points else 0, torch.uint8),
            (factor_count, torch.float32 if factor_count else torch.uint8),
        ]
        spans = []
        end = 0
        for count, dtype in contents:
            start = _round_up(end, dtype.itemsize)
            end = start + count * dtype.itemsize
            spans.append((slice(start, end), dtype))
        return spans


def pair_up(codes: Tensor) -> Tensor:
    """Put two codes into each byte."""
    return codes[..., 0::2] << 4 | codes[..., 1::2]


@functools.cache
def table_on(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return a table of levels as an fp32 tensor, which is sent to each device only once."""
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=True)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
