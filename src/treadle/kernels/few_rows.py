"""The sampler's linear layer on a CPU: a matmul in C for the few rows of a decoding step."""

import ctypes
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.kernels import cpu
from treadle.kernels.self_test import disagreement
from treadle.kernels.slots import choose

MAX_ROWS = 128  # as in cpu/few_rows.c. With more, a blocked matmul is faster
MAX_ROWS_WITH_BF16_UNITS = 8  # the kernel multiplies in fp32, so it beats those units only while memory is the limit
MAX_INPUT = 1 << 18  # elements. The input is read again for each tile of the weight, so it has to stay in the cache


def supports(x: Tensor, weight: Tensor) -> bool:
    """Return whether `linear` takes these operands, and is the fastest matmul for them."""
    if type(x) is not Tensor or type(weight) not in (nn.Parameter, Tensor) or not (x.is_cpu and weight.is_cpu):
        return False
    dtype = x.dtype
    depth = x.shape[-1]
    if weight.dtype != dtype or weight.shape[1] != depth or not weight.is_contiguous():
        return False
    return 0 < x.numel() <= min(MAX_INPUT, _most_rows(dtype) * depth)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`."""
    columns, depth = weight.shape
    x = x.contiguous()
    out = x.new_empty((*x.shape[:-1], columns))
    if bias is not None:
        bias = bias.to(x.dtype).expand(columns).contiguous()
    pointers = out.data_ptr(), x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr()
    kernel = _kernel()
    with cpu.profiler_label(kernel):
        if kernel(*pointers, x.numel() // depth, columns, depth, x.itemsize):
            raise MemoryError
    return out


@functools.cache
def _kernel() -> Any:
    """Return the C function. A step calls it hundreds of times, and declared types convert faster than `cpu.call`."""
    kernel = cpu.library("few_rows").few_rows
    kernel.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 4
    return kernel


@functools.cache
def _most_rows(dtype: torch.dtype) -> int:
    """Return up to how many rows the kernel is used, which is 0 if it cannot run here."""
    if dtype not in (torch.float32, torch.bfloat16):
        return 0
    reason = cpu.missing_requirement() or functools.partial(self_test, dtype)
    if choose("linear", "auto", {"few_rows": reason, "reference": None}) == "reference":
        return 0
    has_bf16_units = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return MAX_ROWS_WITH_BF16_UNITS if has_bf16_units else MAX_ROWS


def self_test(dtype: torch.dtype) -> str | None:
    """Compare the kernel with torch's, in sizes that leave partial tiles."""
    shapes = [(5, 1001), (43, 1001), (43,)]
    with torch.autocast("cpu", enabled=False):
        return disagreement(linear, F.linear, shapes, torch.device("cpu"), dtype, backward=False)
