"""Triton kernels. Each is imported only when its slot picks it."""

from typing import Any

import torch
from torch import Tensor

from treadle.kernels.slots import lacking

WARPS = 8


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """For the kernels that form matrix products."""
    return lacking("triton", device) if device.type == "cuda" and dtype.itemsize == 2 else "it needs CUDA and bf16"


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    if first.numel():
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, num_warps=WARPS)
