"""The linear slot, whose back ends are matmuls, and a linear layer that runs on any of them.

The layer accumulates LoRA's low-rank matmuls into the outputs of the full ones, forward and backward. It can also
accumulate its weight's gradient inside the matmul, so that a micro-batch allocates no gradient of its own.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import few_rows
from treadle.kernels.cpu import matmul
from treadle.kernels.cpu.buffers import empty
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import UnsupportedReason, missing_requirement
from treadle.runtime.machine import cpu_info

FEW_ROWS = 128  # up to this many rows, MKL is faster with the operands transposed


def reference(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Return `left @ right` in the dtype of `left`, or add it in place to `total`, which may have a wider dtype."""
    right = right.to(left.dtype)
    eager_cpu_fp32 = left.is_cpu and left.dtype == torch.float32
    if eager_cpu_fp32 and len(left) <= FEW_ROWS and right.stride(0) == 1:
        result = (right.T @ left.T).T  # up to twice as fast: for `x W`, MKL first repacks W
        # A copy even of one row, since autograd would not let the model change a view in place.
        return result.clone(memory_format=torch.contiguous_format) if total is None else total.add_(result)
    if total is not None:
        return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(left @ right)
    if eager_cpu_fp32:
        return torch.mm(left, right, out=empty(left, len(left), right.shape[1]))
    return left @ right


def native(left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
    """Do as `reference` does, with the C kernel where it supports the operands."""
    if matmul.supports(left, right):
        return matmul.native_matmul(left, right, total)
    return reference(left, right, total)


BACKENDS = {"native": native, "reference": reference}


def unsupported_reasons(device: torch.device, dtype: torch.dtype) -> dict[str, UnsupportedReason]:
    """Return why each back end cannot run here, with the fastest back end first."""
    reason: UnsupportedReason
    if missing := missing_requirement("native", device):
        reason = missing
    elif dtype == torch.float16:
        reason = "it needs fp32 or bf16"
    else:
        reason = functools.partial(_self_test, dtype)
    # torch's matmuls come from MKL and oneDNN, which are tuned for Intel processors.
    if cpu_info("vendor_id") == "AuthenticAMD":
        return {"native": reason, "reference": None}
    return {"reference": None, "native": reason}


@functools.cache
def _self_test(dtype: torch.dtype) -> str | None:
    """Compare the native layer with torch's, on few rows and on many, in sizes that leave partial tiles."""
    layer = functools.partial(linear, backend="native")
    cpu = torch.device("cpu")
    for rows in (5, 149):
        if failure := disagreement(layer, F.linear, [(rows, 301), (131, 301), (131,)], cpu, dtype):
            return failure
    return None


def add_to_gradient(weight: Tensor, left: Tensor, right: Tensor, backend: str) -> None:
    """Add `left @ right` to `weight.grad`."""
    if weight.grad is None and weight.dtype != left.dtype:
        weight.grad = empty(weight, *weight.shape).zero_()
    weight.grad = BACKENDS[backend](left, right, weight.grad)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    backend: str,
    adapter: tuple[Tensor, Tensor] | tuple[None, None] = (None, None),
    in_place: bool = False,
) -> Tensor:
    """Apply a linear layer, and the LoRA matrices `adapter = (A, B)` if given.

        x @ weight.T + bias + (x @ A.T) @ B.T

    The result has the dtype of `x`. Only `weight` may have another dtype, and it is then rounded as it is read. With
    `in_place` the backward pass adds to `weight.grad` directly, so no hook on the weight is called.
    """
    a, b = adapter
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling and torch.is_inference_mode_enabled() and few_rows.supports(x, weight):  # the sampler's steps
        result = few_rows.linear(x, weight, bias)
        if a is None or b is None:
            return result
        return linear(linear(x, a, None, backend), b, None, backend).add_(result)
    rows = x.reshape(-1, x.shape[-1])
    if compiling:  # the compiler brings its own matmuls, and has to see them
        result = F.linear(rows, weight.to(x.dtype), bias)
        if a is not None and b is not None:
            result = result + F.linear(F.linear(rows, a), b)
    elif torch.is_grad_enabled():
        result = _Linear.apply(rows, weight, bias, a, b, backend, in_place)
    else:
        low_rank = None if a is None else BACKENDS[backend](rows, a.T)
        result = _affine(rows, weight, bias, low_rank, b, backend)
    return result.view(*x.shape[:-1], len(weight))


def _affine(
    x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: Tensor | None, b: Tensor | None, backend: str
) -> Tensor:
    """Return `x @ weight.T + bias + low_rank @ b.T`."""
    initial = None if bias is None else bias.repeat(x.shape[0], 1)
    result = BACKENDS[backend](x, weight.T, initial)
    if low_rank is None or b is None:
        return result
    return BACKENDS[backend](low_rank, b.T, result)


# This is one operator so that selective activation checkpointing saves its output, and never sees a matmul's output
# changed in place.
torch.library.define("treadle::affine", torch.library.infer_schema(_affine, mutates_args=()))
torch.library.impl("treadle::affine", "CompositeExplicitAutograd", _affine)
AFFINE = torch.ops.treadle.affine.default


class _Linear(torch.autograd.Function):
    """A linear layer with an optional LoRA adapter, on one back end's matmuls."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        backend: str,
        in_place: bool,
    ) -> Tensor:
        low_rank = None if a is None else BACKENDS[backend](x, a.T)
        needs_x = a is not None or weight.requires_grad
        ctx.save_for_backward(x if needs_x else None, weight, a, b, low_rank)
        ctx.backend = backend
        ctx.in_place_weight = weight if in_place else None
        return AFFINE(x, weight, bias, low_rank, b, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, low_rank = ctx.saved_tensors
        multiply = BACKENDS[ctx.backend]
        grad_x = multiply(grad, weight) if ctx.needs_input_grad[0] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_weight = grad_a = grad_b = None
        if ctx.needs_input_grad[1] and ctx.in_place_weight is not None:
            add_to_gradient(ctx.in_place_weight, grad.T, x, ctx.backend)
        elif ctx.needs_input_grad[1]:
            grad_weight = multiply(grad.T, x)
        if a is not None:
            grad_low_rank = multiply(grad, b)
            if grad_x is not None:
                grad_x = multiply(grad_low_rank, a, grad_x)
            grad_a = multiply(grad_low_rank.T, x)
            grad_b = multiply(low_rank.T, grad).T  # twice as fast as `grad.T @ low_rank`
        return grad_x, grad_weight, grad_bias, grad_a, grad_b, None, None
