"""The back ends of each scan: plain PyTorch, and C or another library's GPU kernel if that passes a self-test."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.kernels import cpu
from treadle.kernels.layout import AttentionLayout
from treadle.kernels.scans import convolution, delta_rule, libraries, mamba, native
from treadle.kernels.self_test import disagreement

Kernel = Callable[..., Tensor]

# The libraries that have such kernels, which transformers calls too: {module: its name in pip}.
GPU_PACKAGES = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}
TEST_LENGTHS = (70, 3, 141, 9)
TEST_PARENTS = (None, 0, 0, None)
LIBRARY_LIMIT = 0.05  # their matmuls are TF32 at best, and a state that is lost or leaks changes far more


@dataclass(frozen=True)
class Operation:
    """One kind of scan, or the convolution."""

    backends: Mapping[str, Kernel]  # reference, native and library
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


def _backends(reference: Kernel, on_cpu: Kernel, on_gpu: Kernel) -> dict[str, Kernel]:
    return {"reference": reference, "native": on_cpu, "library": on_gpu}


OPERATIONS = {
    "convolution": Operation(
        _backends(convolution.convolution, native.convolution, libraries.convolution),
        package="causal_conv1d",
        activations=1,
        from_noise=_convolution_inputs,
    ),
    "delta rule": Operation(
        _backends(delta_rule.delta_rule, native.delta_rule, libraries.delta_rule),
        package="fla",
        activations=5,
        from_noise=_delta_rule_inputs,
    ),
    "Mamba-2 scan": Operation(
        _backends(mamba.mamba2_scan, native.mamba2_scan, libraries.mamba2_scan),
        package="mamba_ssm",
        activations=4,
        from_noise=_mamba2_inputs,
    ),
    "Mamba-1 scan": Operation(
        _backends(mamba.mamba1_scan, native.mamba1_scan, libraries.mamba1_scan),
        package="mamba_ssm",
        activations=4,
        from_noise=_mamba1_inputs,
    ),
}


@dataclass(frozen=True)
class ScanCall:
    """What a layer asks of an operation."""

    operation: str  # a key of `OPERATIONS`
    shapes: tuple[tuple[int, ...], ...]  # of its inputs, without their tokens


def candidate(operation: str, device_type: str) -> str:
    """Return the fastest back end that this machine has for an operation on this kind of device."""
    if device_type == "cpu" and not cpu.missing_requirement():
        return "native"
    package = OPERATIONS[operation].package
    if device_type == "cuda" and (package in sys.modules or importlib.util.find_spec(package)):
        return "library"
    return "reference"


def backend_name(operation: str, backend: str) -> str:
    """Return what users call a back end: a library by its name in pip."""
    return GPU_PACKAGES[OPERATIONS[operation].package] if backend == "library" else backend


@functools.cache
def choose_backend(call: ScanCall, device: torch.device, dtype: torch.dtype) -> str:
    """Return the fastest back end that passes its self-test. One that fails it gives a warning."""
    backend = candidate(call.operation, device.type)
    if backend != "reference" and (failure := self_test(call, backend, device, dtype)):
        name = backend_name(call.operation, backend)
        warnings.warn(f"kernels.scan: {name} is passed over for the {call.operation}, because {failure}", stacklevel=2)
        return "reference"
    return backend


def self_test(call: ScanCall, backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Compare a back end with the reference, on separate samples and on a shared prefix. Return what went wrong."""
    operation = OPERATIONS[call.operation]
    limit = LIBRARY_LIMIT if backend == "library" else None
    options = {"silu": True} if call.operation == "convolution" else {}
    tokens = sum(TEST_LENGTHS)
    shapes = [(tokens, *shape) if index < operation.activations else shape for index, shape in enumerate(call.shapes)]

    def run(kernel: Kernel, layout: AttentionLayout, *noise: Tensor) -> Sequence[Tensor]:
        # Each segment's first tokens are compared by themselves, as a convolution's leak would not show in the whole.
        output = kernel(*operation.from_noise(*noise), layout, **options)
        return output, torch.cat([segment[:2] for segment in output.split(list(layout.lengths))])

    for parents in ((), TEST_PARENTS):
        layout = AttentionLayout.of(TEST_LENGTHS, parents).to(device)
        tested, reference = (
            functools.partial(run, operation.backends[name], layout) for name in (backend, "reference")
        )
        if failure := disagreement(tested, reference, shapes, device, dtype, limit):
            return failure
    return None
