"""Differentiable collectives.

Selective activation checkpointing keeps their results, and does not repeat them. They stay outside compiled code, so
a rank runs the same collectives in the same order whether or not its layers are compiled.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.kernels.keep import keep
from treadle.parallel.mesh import Axis


@torch.compiler.disable
def all_reduce_gradient(x: Tensor, axis: Axis) -> Tensor:
    """Identity forward, all-reduce backward: Megatron's copy into a tensor-parallel region.

    Every rank has the same `x` and does its own part of the work on it, so the ranks' gradients add up.
    """
    return _AllReduce.apply(x, axis, False) if axis.size > 1 and x.requires_grad else x


@torch.compiler.disable
def all_reduce(x: Tensor, axis: Axis) -> Tensor:
    """All-reduce forward, identity backward: Megatron's reduction out of a tensor-parallel region.

    What follows is the same on every rank, and so is its gradient.
    """
    return keep(_AllReduce.apply, x, axis, True) if axis.size > 1 else x


@torch.compiler.disable
def all_to_all(x: Tensor, axis: Axis, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Run an all-to-all along the first dimension. The parts are equal unless their sizes are given."""
    return keep(_AllToAll.apply, x, axis, sent, received) if axis.size > 1 else x


def _all_reduce(x: Tensor, axis: Axis) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=axis.group)
    return x


class _AllReduce(torch.autograd.Function):
    """An all-reduce in the forward pass or in the backward pass, and the identity in the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, in_forward: bool) -> Tensor:
        ctx.axis = axis
        ctx.in_forward = in_forward
        return _all_reduce(x, axis) if in_forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.in_forward else _all_reduce(grad, ctx.axis), None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.reverse = axis, received, sent
        result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=axis.group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
