"""The linear slot, whose entries are matrix products, and a linear layer on any of them.

The layer adds an adapter's thin products into the wide ones' results, both ways. It can also sum its weight's gradient
over packs inside the product, so that no pack has a copy of its own.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.cpu import matmul
from treadle.kernels.cpu.buffers import empty
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, lacking
from treadle.runtime.machine import processor_info

FEW_ROWS = 128


def reference(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """`left @ right` in the dtype of `left`. It is added in place to `total`, which may be wider, if there is one."""
    right = right.to(left.dtype)
    tuned = left.is_cpu and left.dtype == torch.float32 and not torch.compiler.is_compiling()
    if tuned and len(left) <= FEW_ROWS and right.stride(0) == 1:
        result = (right.T @ left.T).T  # up to twice as fast: for `x W`, MKL first repacks W
        return result.contiguous() if total is None else total.add_(result)
    if total is not None:
        return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
    return torch.mm(left, right, out=empty(left, len(left), right.shape[1])) if tuned else left @ right


def native(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    return (matmul.product if matmul.serves(left, right) else reference)(left, right, total)


ENTRIES = {"native": native, "reference": reference}


def obstacles(device: torch.device, dtype: torch.dtype) -> dict[str, UnsupportedReason]:
    """torch's products are MKL's and oneDNN's, which are tuned for Intel's processors. So there they come first."""
    unfit = lacking("native", device) or ("it needs fp32 or bf16" if dtype == torch.float16 else None)
    ranked = ENTRIES if processor_info("vendor_id") == "AuthenticAMD" else reversed(ENTRIES)
    return {entry: unfit or functools.partial(_trial, dtype) if entry == "native" else None for entry in ranked}


@functools.cache
def _trial(dtype: torch.dtype) -> str | None:
    """With few rows and with many, and in sizes that leave partial tiles."""
    layer = functools.partial(linear, entry="native")
    cpu = torch.device("cpu")
    shapes = ([(rows, 301), (131, 301), (131,)] for rows in (5, 149))
    return next(filter(None, (disagreement(layer, F.linear, some, cpu, dtype) for some in shapes)), None)


def add_to_gradient(weight: Tensor, left: Tensor, right: Tensor, entry: str) -> None:
    if weight.grad is None and weight.dtype != left.dtype:
        weight.grad = empty(weight, *weight.shape).zero_()
    weight.grad = ENTRIES[entry](left, right, weight.grad)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    entry: str,
    adapter: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    in_place: bool = False,
) -> Tensor:
    """`x W' + bias + x A' B'`, in the dtype of `x`. Only `weight` may have another, and is then rounded as it is read.

    With `in_place` the backward pass writes to `weight.grad` itself, so no hook on the weight is called.
    """
    rows = x.reshape(-1, x.shape[-1])
    (a, b) = adapter
    if torch.is_grad_enabled():
        result = _Linear.apply(rows, weight, bias, a, b, entry, in_place)
    else:
        result = _affine(rows, weight, bias, None if a is None else ENTRIES[entry](rows, a.T), b, entry)
    return result.view(*x.shape[:-1], len(weight))


def _affine(
    x: Tensor, weight: Tensor, bias: Tensor | None, thin: Tensor | None, b: Tensor | None, entry: str
) -> Tensor:
    result = ENTRIES[entry](x, weight.T, None if bias is None else bias.repeat(x.shape[0], 1))
    return result if thin is None or b is None else ENTRIES[entry](thin, b.T, result)


# One operator, so that selective recomputation keeps its result, and sees no product changed in place.
torch.library.define("treadle::affine", torch.library.infer_schema(_affine, mutates_args=()))
torch.library.impl("treadle::affine", "CompositeExplicitAutograd", _affine)
AFFINE = torch.ops.treadle.affine.default


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        entry: str,
        in_place: bool,
    ) -> Tensor:
        thin = None if a is None else ENTRIES[entry](x, a.T)
        ctx.save_for_backward(x if a is not None or weight.requires_grad else None, weight, a, b, thin)
        ctx.entry = entry
        ctx.owner = weight if in_place else None
        return AFFINE(x, weight, bias, thin, b, entry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, a, b, thin) = ctx.saved_tensors
        product = ENTRIES[ctx.entry]
        of_x = product(grad, weight) if ctx.needs_input_grad[0] else None
        of_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        of_weight = of_a = of_b = None
        if ctx.needs_input_grad[1] and ctx.owner is not None:
            add_to_gradient(ctx.owner, grad.T, x, ctx.entry)
        elif ctx.needs_input_grad[1]:
            of_weight = product(grad.T, x)
        if a is not None:
            of_thin = product(grad, b)
            of_x = None if of_x is None else product(of_thin, a, of_x)
            of_a, of_b = product(of_thin.T, x), product(thin.T, grad).T  # twice as fast as `grad.T @ thin`
        return of_x, of_weight, of_bias, of_a, of_b, None, None
