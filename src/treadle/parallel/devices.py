"""Everything that depends on the kind of device: CPU, CUDA, Ascend NPU or MPS."""

import contextlib
import importlib
import importlib.util
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from treadle.parallel.allocator import use_expandable_segments
from treadle.runtime.errors import InputError
from treadle.runtime.machine import cpu_info, memory_limit

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# The fraction of a device's or host's memory that a run plans with. The rest is for the driver, the allocator's spare
# blocks and other programs.
USABLE = {"cuda": 0.88, "npu": 0.88, "cpu": 0.7, "mps": 0.7}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def kind_of(wanted: str, key: str = "train.device") -> str:
    """Return the device type to use: `wanted` if it is available, or for `auto` the best one that is.

    `key` names the setting in an error.
    """
    if wanted == "auto":
        return next(kind for kind in ("cuda", "npu", "cpu") if _present(kind))
    if wanted not in (*BACKENDS, "mps"):
        raise InputError(f"The device {wanted} is not one of auto, {', '.join(BACKENDS)} or mps")
    if not _present(wanted):
        advice = "; install Ascend's plug-in with `pip install torch-npu`" if wanted == "npu" else ""
        raise InputError(f"{key}: torch finds no {wanted} device on this machine{advice}")
    return wanted


def _present(kind: str) -> bool:
    if kind == "npu":
        if not importlib.util.find_spec("torch_npu"):
            return False
        importlib.import_module("torch_npu")  # adds torch.npu
    return bool(getattr(torch, kind).is_available())


def count(kind: str) -> int:
    """Return how many devices of this type are visible. A CPU counts as one."""
    if kind == "npu":
        return count_npus()
    return torch.cuda.device_count() if kind == "cuda" else 1


def count_npus() -> int:
    """Count the NPUs from the environment, or else from torch, or else from `npu-smi`."""
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "")
    if visible.strip(", "):
        return len([device for device in visible.split(",") if device.strip()])
    if hasattr(torch, "npu") and (found := torch.npu.device_count()):
        return int(found)
    try:
        table = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        table = ""
    # Ids have gaps, and a card with two chips repeats its id, but each chip has one row with a PCI address.
    if chips := re.findall(r"(?im)^\s*\|[^|\n]*\|\s*[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]\s*\|", table):
        return len(chips)
    raise InputError("parallel.processes: neither torch nor `npu-smi info` tells how many NPUs there are; set it")


def claim(kind: str, local_rank: int) -> torch.device:
    """Make a rank's device the current one, set up its allocator, and return it."""
    if kind in ("cpu", "mps"):
        return torch.device(kind)
    use_expandable_segments(kind)
    module = torch.get_device_module(kind)
    # Slurm may show each task only its own devices.
    device = torch.device(kind, local_rank % max(1, module.device_count()))
    module.set_device(device)
    return device


def pinned(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in pinned memory, from which a copy to `device` does not block the host."""
    if device.type not in ("cuda", "npu"):
        return tensor
    with torch.get_device_module(device).device(device):  # a new thread would otherwise create a context on device 0
        return tensor.pin_memory()


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `train.precision`. `auto` is bf16 where the hardware supports it, and otherwise fp32."""
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cpu":  # without these instructions bf16 is emulated, several times slower than fp32
        has_bf16 = torch.cpu._is_avx512_bf16_supported()
    elif device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = device.type == "npu"
    return torch.bfloat16 if has_bf16 else torch.float32


def describe(device: torch.device) -> str:
    """Return the device's name, for people to read."""
    if device.type in ("cuda", "npu"):
        return str(torch.get_device_module(device).get_device_name(device))
    name = cpu_info("model name") or platform.processor() or platform.machine()
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else name


def memory(device: torch.device, ranks_on_host: int) -> int:
    """Return the bytes that one rank may plan with, when `ranks_on_host` ranks share the host's memory.

    It depends on the total memory and not on what is free now, so that a run's plan is repeatable.
    """
    if device.type in ("cuda", "npu"):
        return int(USABLE[device.type] * torch.get_device_module(device).get_device_properties(device).total_memory)
    total = psutil.virtual_memory().total
    total = min(total, memory_limit() or total)
    return int(USABLE[device.type] * total / ranks_on_host)


def release_cached_memory(device: torch.device) -> None:
    """Wait for the device, and give the allocator's free blocks back, so that they do not fragment what comes next."""
    if device.type in ("cuda", "npu", "mps"):
        torch.get_device_module(device).synchronize()
        torch.get_device_module(device).empty_cache()


def peak_memory_mb(device: torch.device) -> float:
    """Return the peak of allocated device memory or, on a CPU, the peak resident size."""
    if device.type in ("cuda", "npu"):
        return float(torch.get_device_module(device).max_memory_allocated(device) / 2**20)
    with contextlib.suppress(OSError, IndexError):  # unlike getrusage, this does not inherit the parent's peak
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@contextlib.contextmanager
def working_on(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Set up the process for a run on `device`."""
    if device.type == "cpu":
        # By default oneDNN caches code and buffers for 1,024 shapes of a bf16 matmul. Packs and experts bring new
        # shapes all the time, which would fill half a gigabyte.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if device.index is not None:
        torch.get_device_module(device).reset_peak_memory_stats(device)
    with _deterministic(deterministic):
        yield


def forked_rng(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a context that puts back the random state of the host and of this device when it ends."""
    if device.index is None:
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device.index], device_type=device.type)


@contextlib.contextmanager
def _deterministic(wanted: bool) -> Iterator[None]:
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
