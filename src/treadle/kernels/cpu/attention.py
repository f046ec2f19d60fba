"""The native entry of the attention slot. It reads shared keys where they lie, and keeps what flash attention keeps."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from treadle.kernels.cpu import is_real, labelled, library
from treadle.kernels.layout import AttentionLayout

MOST_PARTS = 16  # of the keys' gradients, each of which takes their memory
POINTERS = "query key value result totals of_result of_query of_key of_value bounds key_bounds paths"
SIZES = "segments keys key_heads group key_size value_size window parts"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in POINTERS.split()),
        *((name, ctypes.c_long) for name in SIZES.split()),
        ("scale", ctypes.c_float),
    )


def attention(
    query: Tensor, key: Tensor, value: Tensor, layout: AttentionLayout, scale: float, window: int | None
) -> Tensor:
    keys = sum(layout.key_lengths) if layout.paths is None else len(query)
    assert len(query) == sum(layout.lengths) and key.shape[:2] == value.shape[:2] and len(key) == keys
    assert (
        query.shape[1] % key.shape[1] == 0
        and key.shape[2] == query.shape[2]
        and max(key.shape[2], value.shape[2]) <= 256
    )
    return _Attention.apply(query, key, value, layout, scale, min(window or keys, keys))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *rule: Any) -> Tensor:
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        result = totals.new_empty(*totals.shape, value.shape[2])
        _attend([query, key, value, result, totals], torch.get_num_threads(), *rule)
        ctx.save_for_backward(query, key, value, result, totals)
        ctx.rule = rule
        return result.to(value.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, totals = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = min(MOST_PARTS, threads // math.gcd(threads, key.shape[1]))  # so that each thread has as many tasks
        grads = (
            totals.new_empty(query.shape),
            totals.new_zeros(parts, *key.shape),
            totals.new_zeros(parts, *value.shape),
        )
        _attend([query, key, value, result, totals, grad, *grads], parts, *ctx.rule)
        return grads[0], grads[1].sum(0), grads[2].sum(0), None, None, None


def _attend(tensors: list[Tensor], parts: int, layout: AttentionLayout, scale: float, window: int) -> None:
    query, key, value, *_ = tensors = [tensor.float().contiguous() for tensor in tensors]
    if is_real(query):
        pointers = [tensor.data_ptr() for tensor in tensors] + [None] * (9 - len(tensors))
        pointers += [None if x is None else x.data_ptr() for x in (layout.bounds, layout.key_bounds, layout.paths)]
        sizes = len(layout.lengths), *key.shape[:2], query.shape[1] // key.shape[1], key.shape[2], value.shape[2]
        with labelled(attend := library("attention").attend):
            attend(ctypes.byref(_Job(*pointers, *sizes, window, parts, scale)))
