"""The settings of an accelerator's caching allocator.

Packs differ in size, so fixed segments fill with gaps that no later tensor fits. A run that plans to use most of the
device would then run out of memory with gigabytes free. An expandable segment grows in place, and leaves no such gaps.
"""

import os

import torch

EXPANDABLE = "expandable_segments:True"
CUDA_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first


def use_expandable_segments(kind: str) -> None:
    """Turn on expandable segments in this process, unless the user's own settings decide the matter."""
    if kind == "npu":  # Ascend refuses them beside several other settings, so the user's are never added to
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", EXPANDABLE)
        return
    own = next((os.environ[name] for name in CUDA_VARIABLES if name in os.environ), "").strip(", ")
    if "expandable_segments" in own or "backend" in own:
        return
    # Unlike a variable, this call works after the allocator has started, as it may have in a user's script. Nor does
    # it reach child processes, which may share CUDA memory in ways that such segments do not allow.
    torch._C._accelerator_setAllocatorSettings(f"{own},{EXPANDABLE}" if own else EXPANDABLE)
