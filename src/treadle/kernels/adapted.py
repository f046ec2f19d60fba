"""A frozen linear layer with its adapter. The thin products are added into the wide ones' results, both ways."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# One operator, so that selective recomputation keeps its result, and sees no product changed in place.
torch.library.define("treadle::adapted", "(Tensor x, Tensor weight, Tensor? bias, Tensor thin, Tensor b) -> Tensor")
PRODUCT = torch.ops.treadle.adapted.default


@torch.library.impl("treadle::adapted", "CompositeExplicitAutograd")
def _product(x: Tensor, weight: Tensor, bias: Tensor | None, thin: Tensor, b: Tensor) -> Tensor:
    return F.linear(x, weight, bias).addmm_(thin, b.T)


def adapted(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`x W' + bias + scale x A' B'` on [rows, inputs], in the weight's dtype. The weight and bias get no gradient."""
    low = weight.dtype
    return _Adapted.apply(x.to(low), weight, None if bias is None else bias.to(low), (a * scale).to(low), b.to(low))


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        thin = x @ a.T
        ctx.save_for_backward(x, weight, a, b, thin)
        return PRODUCT(x, weight, bias, thin, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, thin = ctx.saved_tensors
        of_thin = grad @ b
        of_x = (grad @ weight).addmm_(of_thin, a) if ctx.needs_input_grad[0] else None
        return of_x, None, None, of_thin.T @ x, grad.T @ thin
