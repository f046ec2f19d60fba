"""The matrices that lie in one parameter. Each is orthogonalised and scaled alone, as if it were stored alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class MatrixBlocks:
    """The default is one whole matrix or, in three dimensions, a stack of them."""

    sizes: tuple[int, ...] = ()  # the blocks take turns, each with this many rows; if they repeat, they interleave
    columns: bool = False  # the turns are of columns
    flatten: bool = False  # one matrix of [first dimension, all others]: a convolution

    def check(self, name: str, shape: Sequence[int]) -> None:
        if len(shape) < 2 or (len(shape) > 3 and not self.flatten):
            raise ValueError(f"{name} has the shape {tuple(shape)}, which is no matrix and no stack of matrices")
        if self.sizes and (self.flatten or min(self.sizes) < 1 or shape[self.dim] % sum(self.sizes)):
            raise ValueError(f"{name} has the shape {tuple(shape)}, which does not split into {self}")

    @property
    def dim(self) -> int:
        return -1 if self.columns else -2

    def stacked(self, shape: Sequence[int]) -> bool:
        return len(shape) == 3 and not self.flatten

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """Of the blocks of one matrix."""
        if self.flatten:
            return [(shape[0], math.prod(shape[1:]))]
        lengths = [shape[self.dim] // sum(self.sizes) * size for size in self.sizes] or [shape[self.dim]]
        return [(shape[-2], length) if self.columns else (length, shape[-1]) for length in lengths]

    def views(self, tensor: Tensor) -> list[Tensor]:
        """For each block, a view whose elements in order are those of [matrices, rows, columns]."""
        if not self.sizes:
            return [tensor]
        return list(tensor.unflatten(self.dim, (-1, sum(self.sizes))).split(list(self.sizes), self.dim))

    def scales(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """0.2 sqrt(the block's longer side), which gives the update AdamW's size, for each element."""
        values = [0.2 * math.sqrt(max(sides)) for sides in self.shapes(shape)]
        if len(set(values)) == 1:
            return like.new_tensor(values[0]).expand(*shape)
        turn = [value for value, size in zip(values, self.sizes, strict=True) for _ in range(size)]
        line = like.new_tensor(turn).repeat(shape[self.dim] // len(turn))
        return (line if self.columns else line[:, None]).expand(*shape)

    def __str__(self) -> str:
        if self.sizes:
            return f"{'columns' if self.columns else 'rows'} of {' + '.join(map(str, self.sizes))}"
        return "flattened" if self.flatten else "whole"
