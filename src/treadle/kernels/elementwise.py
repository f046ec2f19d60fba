"""The `fused` back ends of RMSNorm, SwiGLU and RoPE, in plain torch.

They make few passes over memory, and save at most their inputs for the backward pass.
"""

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
    """Apply the rotary embedding to [tokens, heads, head size]. This is the reference.

        (a, b) -> (a cos - b sin, b cos + a sin)

    `cos` and `sin` are [tokens, rotary size], with each angle in both halves. a and b are the two halves of a head's
    first `rotary size` dimensions. Its other dimensions are unchanged.
    """

    def rotate(x: Tensor) -> Tensor:
        half = cos.shape[1] // 2
        a, b, rest = x.split([half, half, x.shape[2] - 2 * half], 2)
        c = cos[:, None, :half]
        s = sin[:, None, :half]
        return torch.cat([a * c - b * s, b * c + a * s, rest], 2)

    return rotate(query), rotate(key)


class _RmsNorm(torch.autograd.Function):
    """RMSNorm in fp32. With r = rsqrt(mean(x^2) + eps) and g the output's gradient:

    y = x * r * weight
    dx = r * (g * weight - x * r * mean(g * weight * x * r))
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x_fp32 = x.float()
        inverse_rms = torch.rsqrt(x_fp32.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x_fp32 * inverse_rms).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        normed = x * inverse_rms
        scale = weight.float()
        grad_times_normed = grad * normed
        grad_weight = grad_times_normed.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        projection = (grad_times_normed @ scale).unsqueeze(-1)
        grad_x = (grad * scale).addcmul_(normed, projection, value=-1 / len(weight)).mul_(inverse_rms)
        return grad_x, grad_weight, None


class _SwiGlu(torch.autograd.Function):
    """`silu(gate) * up`, which recomputes the activation in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class _Rope(torch.autograd.Function):
    """The rotary embedding. Its backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, -1), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    width = cos.shape[1]
    half = width // 2
    result = x * F.pad(cos, (0, x.shape[2] - width), value=1)[:, None]
    sin = sin[:, None, :half]
    result[..., :half].addcmul_(x[..., half:width], sin, value=-sign)
    result[..., half:width].addcmul_(x[..., :half], sin, value=sign)
    return result
