"""The native back end of paged attention."""

import ctypes

import torch
from torch import Tensor

from treadle.kernels.cpu import is_real, library, profiler_label

# As in paged_attention.c.
SPLIT = 256
MAX_HEAD_SIZE = 1024
POINTERS = "query keys values out sinks partials table lengths"
SIZES = "sequences key_heads group key_size value_size page_size table_width splits item_size window chunk"


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in POINTERS.split()),
        *((name, ctypes.c_long) for name in SIZES.split()),
        ("scale", ctypes.c_float),
        ("cap", ctypes.c_float),
    )


def unsupported_reason(dtype: torch.dtype, head_size: int) -> str | None:
    """Return why the kernel cannot read such pages, or None if it can."""
    if dtype not in (torch.float32, torch.bfloat16):
        return "it needs fp32 or bf16"
    return f"it needs a head size of up to {MAX_HEAD_SIZE}" if head_size > MAX_HEAD_SIZE else None


def paged_attention(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    chunk: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    sequences, heads, key_size = query.shape
    _, key_heads, page_size, value_size = value_pages.shape
    table_width = table.shape[1]
    capacity = table_width * page_size
    splits = -(-min(capacity, chunk or window or capacity) // SPLIT)
    out = value_pages.new_empty(sequences, heads, value_size)
    if not is_real(out):
        return out

    sinks = None if sinks is None else sinks.float().contiguous()
    partials = out.new_empty(sequences * heads * splits * (value_size + 2), dtype=torch.float32)
    tensors = query, key_pages, value_pages, out, sinks, partials, table, lengths
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    sizes = sequences, key_heads, heads // key_heads, key_size, value_size, page_size, table_width, splits
    job = _Job(*pointers, *sizes, out.itemsize, window or 0, chunk or 0, scale, cap or 0)
    kernel = library("paged_attention").paged_attention
    with profiler_label(kernel):
        if kernel(ctypes.byref(job)):
            raise IndexError(f"a length is outside the {capacity} tokens of a row of the block table")
    return out
