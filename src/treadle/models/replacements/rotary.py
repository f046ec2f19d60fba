"""The rope slot. Attention modules call a global function for it, so one instance gets its own copy of `forward`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.elementwise import rope_formula
from treadle.models.patching import with_globals

ROPE_FUNCTION = "apply_rotary_pos_emb"


def stock_rotation(module: nn.Module) -> Callable[..., Any] | None:
    """Return the RoPE function that the module calls, if it is the usual rotation and can be replaced."""
    forward = inspect.unwrap(type(module).forward)
    stock = forward.__globals__.get(ROPE_FUNCTION)
    if ROPE_FUNCTION not in forward.__code__.co_names or not callable(stock):
        return None
    return stock if _is_usual(stock) and with_globals(type(module).forward, {}) else None


def rotating_with(kernel: Any, module: nn.Module, stock: Callable[..., Any]) -> Callable[..., Any]:
    """Return a forward pass for the module that calls `kernel` where its own calls `stock`."""

    def rotation(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or query.ndim != 4 or cos.ndim != 3 or cos.requires_grad:  # a call that was not examined
            return stock(query, key, cos, sin, *args, **kwargs)
        return _on_tokens(kernel, query, key, cos, sin)

    return functools.partial(with_globals(type(module).forward, {ROPE_FUNCTION: rotation}), module)


def _on_tokens(kernel: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Run a kernel for [tokens, heads, size] on [batch, heads, length, size]. The conversions are only views."""
    batch = query.shape[0]
    if batch == 1:  # a pack, which takes half the operators
        rotated = kernel(
            query.squeeze(0).transpose(0, 1), key.squeeze(0).transpose(0, 1), cos.squeeze(0), sin.squeeze(0)
        )
        return tuple(x.transpose(0, 1).unsqueeze(0) for x in rotated)
    tables = (table.expand(batch, -1, -1).flatten(0, 1) for table in (cos, sin))
    rotated = kernel(*(x.transpose(1, 2).flatten(0, 1) for x in (query, key)), *tables)
    return tuple(x.unflatten(0, (batch, -1)).transpose(1, 2) for x in rotated)


@functools.cache
def _is_usual(stock: Callable[..., Any]) -> bool:
    """Return whether `stock` computes the usual rotation.

    It may raise on a table that is narrower than the heads, since its model then never passes one.
    """
    query, key = torch.arange(96.0).sin().view(1, 4, 3, 8).split([3, 1], 1)

    def agrees(half: int) -> bool | None:
        angles = torch.arange(3.0 * half).view(1, 3, half).repeat(1, 1, 2)
        try:
            expected = stock(query, key, angles.cos(), angles.sin())
        except (TypeError, RuntimeError, ValueError, IndexError):
            return None
        pairs = zip(_on_tokens(rope_formula, query, key, angles.cos(), angles.sin()), expected, strict=False)
        return all(ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-6) for ours, theirs in pairs)

    return bool(agrees(4)) and agrees(2) is not False
