"""Differentiable collectives."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.parallel.mesh import Axis


def fan_out(x: Tensor, axis: Axis) -> Tensor:
    """Every rank has the same `x` and does its own part of the work on it, so their gradients add up."""
    return _Sum.apply(x, axis, False) if axis.size > 1 and x.requires_grad else x


def fan_in(x: Tensor, axis: Axis) -> Tensor:
    """Add up the ranks' parts. What follows is the same on every rank, and so is its gradient."""
    return _Sum.apply(x, axis, True) if axis.size > 1 else x


def exchange(x: Tensor, axis: Axis, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """All-to-all along the first dimension, in equal parts unless their sizes are given."""
    return _Exchange.apply(x, axis, sent, received) if axis.size > 1 else x


def _summed(x: Tensor, axis: Axis) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=axis.group)
    return x


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, forwards: bool) -> Tensor:
        ctx.axis = axis
        ctx.forwards = forwards
        return _summed(x, axis) if forwards else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad if ctx.forwards else _summed(grad, ctx.axis), None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.back = axis, received, sent
        result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=axis.group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.back), None, None, None
