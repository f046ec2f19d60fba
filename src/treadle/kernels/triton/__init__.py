"""Triton kernels. Each module is imported only when its back end is chosen.

A long sample's activations pass 2^31 elements, so every count and offset has 64 bits. Annotate integers as `tl.int64`,
because Triton takes `int` for 32 bits and truncates silently, and widen `tl.program_id` before multiplying it.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.kernels.slots import missing_requirement

WARPS = 8


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why the Triton kernels that use `tl.dot` cannot run here, or None if they can."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return "it needs CUDA and bf16"
    return missing_requirement("triton", device)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any) -> None:
    """Launch a kernel on the device of its first argument, unless that tensor is empty."""
    if first.numel():
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, num_warps=WARPS)
