"""Which entry fills each slot."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from treadle.kernels import cpu as native
from treadle.runtime.errors import InputError

# Why an entry cannot run, if it cannot; or a trial that will tell, which is run only if the entry's turn comes.
UnsupportedReason = str | Callable[[], str | None] | None


@dataclass(frozen=True)
class Kernels:
    attention: str
    linear: str
    rms_norm: str
    swiglu: str
    rope: str
    head: str
    experts: str


@dataclass(frozen=True)
class Platform:
    device: str
    module: str = "torch"
    install: str = ""
    generations: range = range(8, 99)  # of CUDA devices: 8 is Ampere, and 9 Hopper


PLATFORMS = {
    "flash3": Platform("cuda", "flash_attn_interface", "a build of flash-attention's hopper folder", range(9, 10)),
    "flash2": Platform("cuda", "flash_attn", "`pip install flash-attn --no-build-isolation`"),
    "varlen": Platform("cuda"),
    "flex": Platform("cuda", "triton", "`pip install triton`"),
    "triton": Platform("cuda", "triton", "`pip install triton`"),
    "liger": Platform("cuda", "liger_kernel", "`pip install liger-kernel`"),
    "ascend": Platform("npu", "torch_npu", "`pip install torch-npu`"),
    "native": Platform("cpu"),
}


def lacking(entry: str, device: torch.device) -> str | None:
    """What this machine lacks for one of the entries that do not run everywhere."""
    platform = PLATFORMS[entry]
    if device.type != platform.device:
        return f"it needs train.device: {platform.device}"
    if entry == "native":
        return native.lacking()
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)[0]) not in platform.generations:
        return f"it does not serve GPUs of compute capability {found}"
    return None if importlib.util.find_spec(platform.module) else f"it needs {platform.install}"


def choose(slot: str, wanted: str, obstacles: Mapping[str, UnsupportedReason]) -> str:
    """`obstacles` lists the entries, fastest first."""
    for entry in obstacles if wanted == "auto" else [wanted]:
        unsupported_reason = obstacles[entry]
        if not (reason := unsupported_reason() if callable(unsupported_reason) else unsupported_reason):
            return entry
        if wanted == "auto" and callable(unsupported_reason):
            warnings.warn(f"kernels.{slot}: {entry} is passed over, because {reason}", stacklevel=2)
    usable = ", ".join(name for name, other in obstacles.items() if name != wanted and not isinstance(other, str))
    raise InputError(f"kernels.{slot}: {wanted} cannot run here, because {reason}. These can: {usable}")
