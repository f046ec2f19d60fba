"""The native entries of the slots rms_norm, swiglu and rope."""

from typing import Any

import torch
from torch import Tensor

from treadle.kernels.cpu import call, library
from treadle.kernels.cpu.buffers import empty

RUN = 32  # rows whose share of a norm weight's gradient is summed by one thread


def _kernels(x: Tensor) -> Any:
    return library("elementwise", "BF16") if x.dtype == torch.bfloat16 else library("elementwise")


def _readable(x: Tensor) -> Tensor:
    return (x if x.dtype == torch.bfloat16 else x.float()).contiguous()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    assert x.shape[-1:] == weight.shape
    return _RmsNorm.apply(_readable(x), weight.float().contiguous(), float(eps)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    assert gate.shape == up.shape
    return _SwiGlu.apply(_readable(gate), _readable(up.to(gate.dtype))).to(gate.dtype)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    assert cos.shape == sin.shape and all(len(x) == len(cos) and x.shape[2] >= cos.shape[1] for x in (query, key))
    tables = cos.float().contiguous(), sin.float().contiguous()
    return tuple(_Rope.apply(_readable(x), *tables, 1.0).to(x.dtype) for x in (query, key))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sizes = x.numel() // len(weight), len(weight), eps
        call(_kernels(x).norm_forward, x, weight, out := empty(x, *x.shape), *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        of_x = torch.empty_like(x)
        parts = weight.new_zeros(-(-ctx.sizes[0] // RUN), len(weight))
        call(_kernels(x).norm_backward, x, weight, grad.contiguous(), of_x, parts, RUN, *ctx.sizes)
        return of_x, parts.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        call(_kernels(gate).swiglu_forward, gate, up, out := empty(up, *up.shape), up.numel())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = torch.empty_like(gate), torch.empty_like(up)
        call(_kernels(gate).swiglu_backward, gate, up, grad.contiguous(), *grads, up.numel())
        return grads


class _Rope(torch.autograd.Function):
    """The backward pass is the same turn, the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.sign = sign
        call(_kernels(x).rotate, x, cos, sin, out := empty(x, *x.shape), *x.shape, cos.shape[1] // 2, sign)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rope.apply(grad.contiguous(), *ctx.saved_tensors, -ctx.sign), None, None, None
