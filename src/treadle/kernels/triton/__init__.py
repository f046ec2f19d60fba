"""Triton kernels. Each is imported only when its slot picks it."""

import importlib.util

import torch


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda" or dtype.itemsize != 2:
        return "it needs CUDA and bf16"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an Ampere GPU or later"
    return None if importlib.util.find_spec("triton") else "it needs `pip install triton`"
