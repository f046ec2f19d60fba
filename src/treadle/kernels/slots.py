"""The choice of a back end for each kernel slot."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import PathFinder

import torch

from treadle.kernels import cpu
from treadle.runtime.errors import InputError

# Why a back end cannot run, or None if it can. A callable is a self-test that returns the same, and it is run only if
# that back end is about to be chosen.
UnsupportedReason = str | Callable[[], str | None] | None


@dataclass(frozen=True)
class Kernels:
    """The name of the back end that fills each of a model's slots."""

    attention: str  # several are joined with "+", if kinds of layer differ in theirs
    linear: str
    rms_norm: str
    swiglu: str
    rope: str
    head: str
    experts: str


@dataclass(frozen=True)
class Platform:
    """What a back end needs from the machine."""

    device: str
    module: str = "torch"  # which must be installed
    install: str = ""  # how to install it
    generations: range = range(8, 99)  # major CUDA compute capabilities: 8 is Ampere, 9 Hopper, 10 Blackwell

    def wrong_hardware(self, kind: str, generation: int | None) -> str | None:
        """Return why a kind of device is not this platform's, or None if it is. `generation` is a GPU's, if known."""
        if kind != self.device:
            return f"it needs train.device: {self.device}"
        if kind == "cuda" and generation is not None and generation not in self.generations:
            return f"it does not support GPUs of compute capability {generation}"
        return None


# A back end that is not listed is plain torch: it runs everywhere, and needs no self-test.
PLATFORMS = {
    "flash3": Platform("cuda", "flash_attn_interface", "a build of flash-attention's hopper folder", range(9, 10)),
    "flash4": Platform("cuda", "flash_attn.cute", "`pip install --pre flash-attn-4`", range(9, 12)),
    "cudnn": Platform("cuda", generations=range(9, 11)),  # on other cards it is no faster than flash attention 2
    "flash2": Platform("cuda", "flash_attn.flash_attn_interface", "`pip install flash-attn --no-build-isolation`"),
    "varlen": Platform("cuda"),
    "flex": Platform("cuda", "triton", "`pip install triton`"),
    "triton": Platform("cuda", "triton", "`pip install triton`"),
    "liger": Platform("cuda", "liger_kernel", "`pip install liger-kernel`"),
    "ascend": Platform("npu", "torch_npu", "`pip install torch-npu`"),
    "native": Platform("cpu"),
}


def missing_requirement(backend: str, device: torch.device) -> str | None:
    """Return what this machine lacks for a back end in `PLATFORMS`, or None if it lacks nothing."""
    platform = PLATFORMS[backend]
    needs_this_gpu = device.type == platform.device == "cuda"
    generation = torch.cuda.get_device_capability(device)[0] if needs_this_gpu else None
    if reason := platform.wrong_hardware(device.type, generation):
        return reason
    if backend == "native":
        return cpu.missing_requirement()
    return None if _is_installed(platform.module) else f"it needs {platform.install}"


def _is_installed(module: str) -> bool:
    """Look for a module without importing its package, which may be broken. Flash attention 2 and 4 share theirs."""
    package, _, child = module.partition(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not child:
        return spec is not None
    return PathFinder.find_spec(module, list(spec.submodule_search_locations or ())) is not None


def choose(slot: str, wanted: str, reasons: Mapping[str, UnsupportedReason]) -> str:
    """Return the back end `wanted`, or for `auto` the first in `reasons` that can run.

    `auto` warns when it skips a back end that fails its self-test. Naming one that cannot run is an error.
    """
    candidates = list(reasons) if wanted == "auto" else [wanted]
    for backend in candidates:
        reason = reasons[backend]
        if callable(reason):
            reason = reason()
            if reason and wanted == "auto":
                warnings.warn(f"kernels.{slot}: {backend} is passed over, because {reason}", stacklevel=2)
        if not reason:
            return backend
    usable = ", ".join(name for name, other in reasons.items() if name != wanted and not isinstance(other, str))
    raise InputError(f"kernels.{slot}: {wanted} cannot run here, because {reason}. These can: {usable}")
