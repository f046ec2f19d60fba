"""Stochastic rounding to bf16, with which updates far below bf16's spacing still add up.

A value is rounded away from zero with a probability equal to its share of the way to that neighbour, so the rounding
has no bias. The noise is a hash of a label and of the element's index in the whole tensor. Replicas of a weight
therefore stay equal to the bit, no layout changes the draws, and a checkpoint needs no random state.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.kernels.rounding_noise import RoundingNoise

# The most elements that plain torch holds in fp32 at a time. A CPU needs them to fit its cache, and an accelerator
# needs few kernel launches.
SLICE_ON_CPU = 2**18
SLICE_ELSEWHERE = 2**24


def slice_elements(device: torch.device) -> int:
    """Return the most elements that are copied to fp32 at a time on this device."""
    return SLICE_ON_CPU if device.type == "cpu" else SLICE_ELSEWHERE


def stack_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return a shape as [matrices, rows, columns]. No layout cuts a dimension after the third."""
    matrices, rows, *rest = (1,) * (3 - len(shape)) + tuple(shape)
    return matrices, rows, math.prod(rest)


def as_rows(tensor: Tensor) -> Tensor:
    """Return a view of a contiguous tensor in which the rows of all its matrices follow each other."""
    return tensor.view(-1, stack_shape(tensor.shape)[2])


def row_slices(matrix: Tensor) -> Iterator[slice]:
    """Cut a matrix into slices of whole rows, each small enough to be copied to fp32."""
    size = max(1, slice_elements(matrix.device) // matrix.shape[1])
    for start in range(0, len(matrix), size):
        yield slice(start, min(start + size, len(matrix)))


@dataclass(frozen=True)
class Rounding:
    """How one change to one bf16 tensor is rounded."""

    label: str  # the seed of the noise. No two changes may share one
    global_shape: tuple[int, ...]
    backend: str = "reference"

    def noise_at(self, offset: Sequence[int], shape: Sequence[int]) -> RoundingNoise:
        """Return the noise for the part of this shape that starts at `offset` in the whole tensor."""
        matrix, row, column, *_ = (0,) * (3 - len(offset)) + tuple(offset)
        whole_rows = stack_shape(self.global_shape)[1]
        return RoundingNoise(
            key=zlib.crc32(self.label.encode()),
            first_row=matrix * whole_rows + row,
            first_column=column * math.prod(self.global_shape[3:]),
            part_rows=stack_shape(shape)[1],
            whole_rows=whole_rows,
        )

    def addcmul(
        self, part: Tensor, offset: Sequence[int], values: Tensor, factors: Tensor, alpha: float = 1, keep: float = 1
    ) -> None:
        """Set the contiguous part that starts at `offset` to this, which is computed in fp32 and rounded once:

            keep * part + alpha * factors * values

        `values` has the part's shape, and `factors` can be broadcast to it.
        """
        if not part.numel():
            return
        matrix = as_rows(part)
        factors = factors.expand(part.shape).reshape(matrix.shape)
        noise = self.noise_at(offset, part.shape)
        ADDCMUL[self.backend](matrix, as_rows(values.contiguous()), factors, alpha, keep, noise)


def _addcmul(matrix: Tensor, values: Tensor, factors: Tensor, alpha: float, keep: float, noise: RoundingNoise) -> None:
    for rows in row_slices(matrix):
        exact = matrix[rows].float()
        if keep != 1:
            exact.mul_(keep)
        exact.addcmul_(values[rows].float(), factors[rows], value=alpha)
        noise.round_into(matrix, rows, exact)


def _triton_addcmul(
    matrix: Tensor, values: Tensor, factors: Tensor, alpha: float, keep: float, noise: RoundingNoise
) -> None:
    from treadle.kernels.triton.optimizer import addcmul

    addcmul(matrix, values, factors, alpha, keep, noise)


ADDCMUL = {"triton": _triton_addcmul, "reference": _addcmul}
