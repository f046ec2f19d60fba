"""A linear layer whose weight's gradient is summed over packs inside the product, with no copy of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def accumulating(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In the weight's dtype. The backward pass writes to `weight.grad` itself, so no hook on the weight is called."""
    return _Accumulating.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], len(weight))


class _Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (x,), weight = ctx.saved_tensors, ctx.weight
        weight.grad = grad.T @ x if weight.grad is None else weight.grad.addmm_(grad.T, x)
        of_x, _, of_bias = ctx.needs_input_grad
        return grad @ weight if of_x else None, None, grad.sum(0) if of_bias else None
