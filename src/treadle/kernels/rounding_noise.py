"""The random bits of stochastic rounding: a hash of a key, and of an element's row and column in the whole tensor."""

from dataclasses import dataclass

import torch
from torch import Tensor

# 2^32 over the golden ratio, which spreads consecutive indices, and the multipliers of MurmurHash3's finaliser.
SPREAD = 0x9E3779B9
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35


@dataclass(frozen=True)
class RoundingNoise:
    """The random bits for one part of a tensor, whose rows are numbered as by `rounding.as_rows`."""

    key: int  # 32 bits
    first_row: int  # of the part, in the whole tensor
    first_column: int
    part_rows: int  # in one matrix of the part
    whole_rows: int  # in one matrix of the whole tensor

    def bits(self, rows: slice, columns: int, device: torch.device) -> Tensor:
        """Return a number from 0 to 65,535 for each element of these rows, in int32."""
        own_row = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=device)
        row = self.first_row + own_row // self.part_rows * self.whole_rows + own_row % self.part_rows
        column = torch.arange(self.first_column, self.first_column + columns, dtype=torch.int32, device=device)
        row_key = _mix(row * _signed(SPREAD) + _signed(self.key))
        return _shift_right(_mix(row_key[:, None] + column * _signed(SPREAD)), 16)

    def round_into(self, matrix: Tensor, rows: slice, values: Tensor) -> None:
        """Write fp32 `values` to these rows of a bf16 matrix."""
        # bf16 is the upper half of fp32, so noise in the lower half carries over with just the right probability.
        bits = self.bits(rows, matrix.shape[1], matrix.device).add_(values.view(torch.int32))
        rounded = bits.bitwise_and_(-(2**16)).view(torch.float32)
        matrix[rows] = torch.where(values.isnan(), values, rounded)  # a carry could turn a NaN into a zero


def _mix(x: Tensor) -> Tensor:
    """Hash int32 numbers in place. The upper bits of the result are the best mixed."""
    x ^= _shift_right(x, 16)
    x *= _signed(FIRST_MULTIPLIER)
    x ^= _shift_right(x, 13)
    x *= _signed(SECOND_MULTIPLIER)
    return x


def _shift_right(x: Tensor, places: int) -> Tensor:
    """Shift int32 numbers as if they had no sign. torch has no arithmetic on uint32."""
    return (x >> places).bitwise_and_(2 ** (32 - places) - 1)


def _signed(number: int) -> int:
    """Return the signed 32-bit number with the same bits."""
    return number - 2**32 if number >= 2**31 else number
