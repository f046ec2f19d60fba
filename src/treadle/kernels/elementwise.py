"""RMSNorm, SwiGLU and RoPE that make few passes over memory, and keep at most their inputs for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type != "cuda":
        return _RmsNorm.apply(x, weight, eps)
    with torch.autocast("cuda", enabled=False):  # torch's kernel is fused only when the two dtypes agree
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, up)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rope.apply(query, cos, sin), _Rope.apply(key, cos, sin)


def rope_formula(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """On [tokens, heads, size]. The tables are [tokens, width], with each angle in both halves. The rest stays."""

    def turned(x: Tensor) -> Tensor:
        half = cos.shape[1] // 2
        (a, b, rest) = x.split([half, half, x.shape[2] - 2 * half], 2)
        c = cos[:, None, :half]
        s = sin[:, None, :half]
        return torch.cat([a * c - b * s, b * c + a * s, rest], 2)

    return turned(query), turned(key)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, inverse)
        return (wide * inverse).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        unit = x * inverse
        scale = weight.float()
        product = grad * unit
        grad_weight = product.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along = (product @ scale).unsqueeze(-1)
        return (grad * scale).addcmul_(unit, along, value=-1 / len(weight)).mul_(inverse), grad_weight, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class _Rope(torch.autograd.Function):
    """The gradient is the opposite turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, way: int) -> Tensor:
    width = cos.shape[1]
    half = cos.shape[1] // 2
    result = x * F.pad(cos, (0, x.shape[2] - width), value=1)[:, None]
    sin = sin[:, None, :half]
    result[..., :half].addcmul_(x[..., half:width], sin, value=-way)
    result[..., half:width].addcmul_(x[..., :half], sin, value=way)
    return result
