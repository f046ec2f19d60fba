"""The matrices inside one parameter, such as a fused QKV projection.

Muon orthogonalises and scales each of them as if it were a parameter of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class MatrixBlocks:
    """How a parameter splits into matrices.

    The default is one whole matrix or, in three dimensions, a stack of them.
    """

    # The rows of each block, in order. If they add up to less than the parameter has, the pattern repeats.
    sizes: tuple[int, ...] = ()
    columns: bool = False  # whether `sizes` counts columns instead of rows
    flatten: bool = False  # whether it is one matrix of [first dimension, all the others], as for a convolution

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Raise ValueError if a parameter of this shape does not split into these blocks."""
        if len(shape) < 2 or (len(shape) > 3 and not self.flatten):
            raise ValueError(f"{name} has the shape {tuple(shape)}, which is no matrix and no stack of matrices")
        if self.sizes and (self.flatten or min(self.sizes) < 1 or shape[self.dim] % sum(self.sizes)):
            raise ValueError(f"{name} has the shape {tuple(shape)}, which does not split into {self}")

    @property
    def dim(self) -> int:
        """The dimension that `sizes` splits."""
        return -1 if self.columns else -2

    def stacked(self, shape: Sequence[int]) -> bool:
        """Return whether a parameter of this shape is a stack of matrices, such as an MoE layer's experts."""
        return len(shape) == 3 and not self.flatten

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """Return the (rows, columns) of each block of one matrix."""
        if self.flatten:
            return [(shape[0], math.prod(shape[1:]))]
        length = shape[self.dim]
        lengths = [length // sum(self.sizes) * size for size in self.sizes] if self.sizes else [length]
        return [(shape[-2], length) if self.columns else (length, shape[-1]) for length in lengths]

    def views(self, tensor: Tensor) -> list[Tensor]:
        """Return a view of each block. Its elements, in order, are those of [matrices, rows, columns]."""
        if not self.sizes:
            return [tensor]
        return list(tensor.unflatten(self.dim, (-1, sum(self.sizes))).split(list(self.sizes), self.dim))

    def scales(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return the factor on each element's update, which gives the update the RMS of AdamW's (Moonlight).

        0.2 * sqrt(max(rows, columns)), for the block that the element is in
        """
        values = [0.2 * math.sqrt(max(sides)) for sides in self.shapes(shape)]
        if len(set(values)) == 1:
            return like.new_tensor(values[0]).expand(*shape)
        pattern = [value for value, size in zip(values, self.sizes, strict=True) for _ in range(size)]
        along_dim = like.new_tensor(pattern).repeat(shape[self.dim] // len(pattern))
        return (along_dim if self.columns else along_dim[:, None]).expand(*shape)

    def __str__(self) -> str:
        if self.sizes:
            return f"{'columns' if self.columns else 'rows'} of {' + '.join(map(str, self.sizes))}"
        return "flattened" if self.flatten else "whole"
