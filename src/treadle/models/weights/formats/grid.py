"""The 4-bit grids that weights are stored on, and a region's codes and scales as the files have them."""

from dataclasses import dataclass

import torch
from torch import Tensor

E2M1_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
# bitsandbytes' two: the quantiles of a normal distribution (QLoRA), and its own 4-bit float.
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FP4_LEVELS = tuple(sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3))
INT4_LEVELS = tuple(float(level) for level in range(-8, 8))

_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")
E4M3_LEVELS = tuple(_BYTES.view(torch.float8_e4m3fn).float().tolist())
E8M0_LEVELS = tuple(_BYTES.view(torch.float8_e8m0fnu).float().tolist())  # 2 ** (byte - 127)


@dataclass(frozen=True)
class Grid:
    """The values that a 4-bit weight can take: 16 levels, times a scale for each block of inputs."""

    name: str  # nf4, fp4, mxfp4, nvfp4 or int4
    levels: tuple[float, ...]
    block: int
    scale_dtype: torch.dtype  # as stored; uint8 if a scale is itself a code
    scale_levels: tuple[float, ...] = ()  # the 256 values of such a code
    zero_points: bool = False


@dataclass(frozen=True)
class Blocks:
    """Whole blocks of a 4-bit weight, as [..., outputs, inputs]. All but `codes` have one element for each block.

    value = (levels[code] - levels[zero_point]) * scale
    scale = scale_levels[scale_code] * factor + offset, if the grid has `scale_levels`
    """

    codes: Tensor  # uint8, one for each weight
    scales: Tensor  # fp32
    zero_points: Tensor | None = None  # uint8
    scale_codes: Tensor | None = None  # uint8
    factors: Tensor | None = None  # fp32
    offsets: Tensor | None = None  # fp32

    def parts(self) -> dict[str, Tensor]:
        """Return the tensors that this grid has, by their fields' names."""
        return {name: part for name, part in vars(self).items() if part is not None}

    def transposed(self) -> "Blocks":
        return Blocks(**{name: part.mT for name, part in self.parts().items()})


def mxfp4_grid(block: int = 32) -> Grid:
    return Grid("mxfp4", E2M1_LEVELS, block, torch.uint8, E8M0_LEVELS)


def nvfp4_grid(block: int = 16) -> Grid:
    return Grid("nvfp4", E2M1_LEVELS, block, torch.uint8, E4M3_LEVELS)


def int4_grid(block: int, scale_dtype: torch.dtype, zero_points: bool) -> Grid:
    return Grid("int4", INT4_LEVELS, block, scale_dtype, zero_points=zero_points)
