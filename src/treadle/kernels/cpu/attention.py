"""The native back end of the attention slot: flash attention in C. It reads shared keys in place, without a copy."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.cpu import is_real, library, profiler_label
from treadle.kernels.layout import AttentionLayout

MAX_PARTS = 16  # partial sums of the keys' and values' gradients. Each is as large as the whole gradient
# The fields of `Job` in attention.c.
POINTERS = "query key value result logsumexp grad_result grad_query grad_key grad_value bounds key_bounds paths ahead"
SIZES = "segments keys key_heads group key_size value_size window parts"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in POINTERS.split()),
        *((name, ctypes.c_long) for name in SIZES.split()),
        ("scale", ctypes.c_float),
    )


def native_attention(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, scale: float, window: int | None
) -> Tensor:
    """Compute attention under a layout, in fp32. `window` is the size of a sliding window."""
    keys = len(key)
    # The C code checks no bounds.
    assert len(query) == sum(layout.lengths)
    assert keys == sum(layout.key_lengths) if layout.paths is None else keys >= len(query)
    assert key.shape[:2] == value.shape[:2]
    assert query.shape[1] % key.shape[1] == 0
    assert key.shape[2] == query.shape[2]
    assert max(key.shape[2], value.shape[2]) <= 256
    return _Attention.apply(query, key, value, layout, scale, min(window or keys, keys))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rule: Any) -> Tensor:
        logsumexp = query.new_empty(query.shape[:2], dtype=torch.float32)
        result = logsumexp.new_empty(*logsumexp.shape, value.shape[2])
        _attend([query, key, value, result, logsumexp], torch.get_num_threads(), *rule)
        ctx.save_for_backward(query, key, value, result, logsumexp)
        ctx.rule = rule
        return result.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, logsumexp = ctx.saved_tensors
        threads = torch.get_num_threads()
        # So that all threads get equally many tasks.
        parts = min(MAX_PARTS, threads // math.gcd(threads, key.shape[1]))
        grad_query = logsumexp.new_empty(query.shape)
        grad_key = logsumexp.new_zeros(parts, *key.shape)
        grad_value = logsumexp.new_zeros(parts, *value.shape)
        _attend([query, key, value, result, logsumexp, grad, grad_query, grad_key, grad_value], parts, *ctx.rule)
        return grad_query, grad_key.sum(0), grad_value.sum(0), None, None, None


def _attend(tensors: list[Tensor], parts: int, layout: AttentionLayout, scale: float, window: int) -> None:
    """Run the forward pass on the first five tensors of `POINTERS`, or the backward pass on the first nine."""
    tensors = [tensor.float().contiguous() for tensor in tensors]
    query, key, value = tensors[:3]
    if not is_real(query):
        return
    pointers = [tensor.data_ptr() for tensor in tensors] + [None] * (9 - len(tensors))
    indices = layout.bounds, layout.key_bounds, layout.paths, layout.ahead
    pointers += [None if x is None else x.data_ptr() for x in indices]
    keys, key_heads, key_size = key.shape
    group = query.shape[1] // key_heads
    job = _Job(*pointers, len(layout.lengths), keys, key_heads, group, key_size, value.shape[2], window, parts, scale)
    attend = library("attention").attend
    with profiler_label(attend):
        attend(ctypes.byref(job))
