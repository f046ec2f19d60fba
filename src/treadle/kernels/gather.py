"""Gathering rows that may repeat, with their gradients summed in fp32.

On a GPU the backward pass of `index_select` adds with atomics, in the tensor's own dtype. In bf16 each addend then
rounds the sum: a prefix that 256 samples share would get a gradient with ten times the error of one rounding.
"""

from typing import Any

import torch
from torch import Tensor


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return `rows[indices]`, for indices of one dimension."""
    if rows.requires_grad and rows.dtype.itemsize == 2:
        return _GatherRows.apply(rows, indices)
    return rows.index_select(0, indices)


def merge_repeats(grad: Tensor, indices: Tensor) -> Tensor:
    """Return a lookup's gradient with each index's whole sum at its first occurrence, and zeros at its others.

    The lookup's own backward pass then has nothing to round, and no fp32 copy of its table is needed.
    `grad` is [*indices.shape, width].
    """
    indices = indices.flatten()
    ordered, order = indices.sort(stable=True)
    firsts = order[torch.searchsorted(ordered, indices)]
    return _sum_rows(grad.reshape(len(indices), grad.shape[-1]), firsts, len(indices)).view_as(grad)


def _sum_rows(addends: Tensor, indices: Tensor, count: int) -> Tensor:
    """Add each row into the row that its index names, of `count` rows, and round once."""
    sums = addends.new_zeros(count, *addends.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, indices, addends.float()).to(addends.dtype)


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.count = len(rows)
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_rows(grad, ctx.saved_tensors[0], ctx.count), None
