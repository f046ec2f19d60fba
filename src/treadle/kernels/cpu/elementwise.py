"""The native back ends of the rms_norm, swiglu and rope slots."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.cpu.buffers import empty

ROWS_PER_SUM = 32  # rows that one thread sums into one partial gradient of a norm's weight


def _library_for(x: Tensor) -> Any:
    return library("elementwise", "BF16") if x.dtype == torch.bfloat16 else library("elementwise")


def _as_input(x: Tensor) -> Tensor:
    """Return `x` as the C kernels take it: contiguous, in bf16 or fp32."""
    return (x if x.dtype == torch.bfloat16 else x.float()).contiguous()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.shape[-1:] == weight.shape
    return _RmsNorm.apply(_as_input(x), weight.float().contiguous(), float(eps)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    assert gate.shape == up.shape
    return _SwiGlu.apply(_as_input(gate), _as_input(up.to(gate.dtype))).to(gate.dtype)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    assert cos.shape == sin.shape and all(len(x) == len(cos) and x.shape[2] >= cos.shape[1] for x in (query, key))
    tables = cos.float().contiguous(), sin.float().contiguous()
    return tuple(_Rope.apply(_as_input(x), *tables, 1.0).to(x.dtype) for x in (query, key))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = x.numel() // len(weight), len(weight), eps
        out = empty(x, *x.shape)
        call(_library_for(x).norm_forward, x, weight, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        partial_sums = weight.new_zeros(math.ceil(ctx.sizes[0] / ROWS_PER_SUM), len(weight))
        call(
            _library_for(x).norm_backward, x, weight, grad.contiguous(), grad_x, partial_sums, ROWS_PER_SUM, *ctx.sizes
        )
        return grad_x, partial_sums.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = empty(up, *up.shape)
        call(_library_for(gate).swiglu_forward, gate, up, out, up.numel())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call(_library_for(gate).swiglu_backward, gate, up, grad.contiguous(), *grads, up.numel())
        return grads


class _Rope(torch.autograd.Function):
    """The rotary embedding. Its backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        out = empty(x, *x.shape)
        call(_library_for(x).rotate, x, cos, sin, out, *x.shape, cos.shape[1] // 2, sign)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rope.apply(grad.contiguous(), *ctx.saved_tensors, -ctx.sign), None, None, None
