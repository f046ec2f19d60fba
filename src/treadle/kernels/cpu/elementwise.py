"""The native back ends of the rms_norm, swiglu and rope slots.

In a decoding step, the Python around these kernels takes longer than they do. So they skip autograd when it is off.
"""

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


def _in_dtype_of(like: Tensor, x: Tensor) -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.shape[-1:] == weight.shape
    norm = _RmsNorm.apply if torch.is_grad_enabled() else _normalise
    return _in_dtype_of(x, norm(_as_input(x), weight.float().contiguous(), float(eps)))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    assert gate.shape == up.shape
    activate = _SwiGlu.apply if torch.is_grad_enabled() else _activate
    return _in_dtype_of(gate, activate(_as_input(gate), _as_input(_in_dtype_of(gate, up))))


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    tokens, width = cos.shape
    assert sin.shape == (tokens, width) and query.shape[0] == key.shape[0] == tokens
    assert min(query.shape[2], key.shape[2]) >= width
    tables = cos.float().contiguous(), sin.float().contiguous()
    rotate = _Rope.apply if torch.is_grad_enabled() else _rotate
    return tuple(_in_dtype_of(x, rotate(_as_input(x), *tables, 1.0)) for x in (query, key))


def _normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = empty(x, *x.shape)
    width = x.shape[-1]
    call(_library_for(x).norm_forward, x, weight, out, x.numel() // width, width, eps)
    return out


def _activate(gate: Tensor, up: Tensor) -> Tensor:
    out = empty(up, *up.shape)
    call(_library_for(gate).swiglu_forward, gate, up, out, up.numel())
    return out


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
    out = empty(x, *x.shape)
    call(_library_for(x).rotate, x, cos, sin, out, *x.shape, cos.shape[1] // 2, sign)
    return out


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = x.numel() // len(weight), len(weight), eps
        return _normalise(x, weight, eps)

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
        return _activate(gate, up)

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
        return _rotate(x, cos, sin, sign)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rope.apply(grad.contiguous(), *ctx.saved_tensors, -ctx.sign), None, None, None
