"""The back ends of each scan: plain PyTorch, and another library's GPU kernel if it passes a self-test."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans import convolution, delta_rule, libraries, mamba
from treadle.kernels.self_test import disagreement

Kernel = Callable[..., Tensor]

# The libraries that have such kernels, which transformers calls too: {module: its name in pip}.
GPU_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}
TEST_LENGTHS = (70, 3, 141, 9)
TEST_PARENTS = (None, 0, 0, None)
TEST_LIMIT = 0.05  # their matmuls are TF32 at best, and a state that is lost or leaks changes far more


@dataclass(frozen=True)
class Operation:
    """One kind of scan, or the convolution."""

    plain: Kernel
    on_library: Kernel
    package: str  # a key of `GPU_PACKAGES`
    activations: int  # how many of its inputs have tokens; the rest are weights
    from_noise: Callable[..., Sequence[Tensor]]  # makes valid inputs of random ones, with a slow decay


def _convolution_inputs(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
    return x, weight.float(), bias.float()


def _delta_rule_inputs(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Sequence[Tensor]:
    return query, key, value, -F.softplus(g.float() - 4), beta.sigmoid()


def _mamba2_inputs(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor) -> Sequence[Tensor]:
    return x, F.softplus(dt.float() - 3), b, c, -a.float().sigmoid(), d.float()


def _mamba1_inputs(
    x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, dt_bias: Tensor
) -> Sequence[Tensor]:
    return x, dt, b, c, -a.float().sigmoid(), d.float(), dt_bias.float() - 3


OPERATIONS = {
    "convolution": Operation(convolution.convolution, libraries.convolution, "causal_conv1d", 1, _convolution_inputs),
    "delta rule": Operation(delta_rule.delta_rule, libraries.delta_rule, "fla", 5, _delta_rule_inputs),
    "Mamba-2 scan": Operation(mamba.mamba2_scan, libraries.mamba2_scan, "mamba_ssm", 4, _mamba2_inputs),
    "Mamba-1 scan": Operation(mamba.mamba1_scan, libraries.mamba1_scan, "mamba_ssm", 4, _mamba1_inputs),
}


@dataclass(frozen=True)
class ScanCall:
    """What a layer asks of an operation."""

    operation: str  # a key of `OPERATIONS`
    shapes: tuple[tuple[int, ...], ...]  # of its inputs, without their tokens


def library_is_installed(operation: str, device_type: str) -> bool:
    """Return whether this machine has the library that runs an operation on this kind of device."""
    return device_type == "cuda" and importlib.util.find_spec(OPERATIONS[operation].package) is not None


@functools.cache
def uses_library(call: ScanCall, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the call runs on its library. One that is installed but fails its self-test gives a warning."""
    if not library_is_installed(call.operation, device.type):
        return False
    failure = self_test(call, device, dtype)
    if failure:
        package = GPU_PACKAGES[OPERATIONS[call.operation].package]
        warnings.warn(f"the {call.operation} of {package} is passed over, because {failure}", stacklevel=2)
    return not failure


def self_test(call: ScanCall, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare the library with plain PyTorch, on separate samples and on a shared prefix. Return what went wrong."""
    operation = OPERATIONS[call.operation]
    options = {"silu": True} if call.operation == "convolution" else {}
    tokens = sum(TEST_LENGTHS)
    shapes = [(tokens, *shape) if index < operation.activations else shape for index, shape in enumerate(call.shapes)]

    def run(kernel: Kernel, layout: AttentionLayout, *noise: Tensor) -> Sequence[Tensor]:
        # Each segment's first tokens are compared by themselves, as a convolution's leak would not show in the whole.
        output = kernel(*operation.from_noise(*noise), layout, **options)
        return output, torch.cat([segment[:2] for segment in output.split(list(layout.lengths))])

    for parents in ((), TEST_PARENTS):
        layout = AttentionLayout.of(TEST_LENGTHS, parents).to(device)
        on_library = functools.partial(run, operation.on_library, layout)
        plain = functools.partial(run, operation.plain, layout)
        if failure := disagreement(on_library, plain, shapes, device, dtype, TEST_LIMIT):
            return failure
    return None
