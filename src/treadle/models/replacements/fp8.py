"""The layers' matmuls in fp8, through torchao. Weights, and all else, stay as they are under bf16."""

import functools

import torch
from torch import Tensor, nn

from treadle.kernels import compiler
from treadle.kernels.self_test import disagreement
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, parent_of
from treadle.runtime.errors import InputError
from treadle.runtime.extras import require

ALIGNMENT = 16  # both sizes of a matrix must be multiples of this
TOLERANCE = 0.15  # a matmul's relative error in the self-test: gradients have two bits of mantissa


def check_device(device: torch.device) -> None:
    """Refuse fp8 if torchao is missing, or if the device has no fp8 matmul. A CPU emulates one."""
    require("torchao", "train.precision: fp8")
    if device.type != "cpu" and not (device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)):
        raise InputError("train.precision: fp8 needs a GPU of compute capability 8.9 or more; use bf16")


def convert_to_fp8(model: Model, device: torch.device, tensor_parallel_size: int) -> str:
    """Convert the layers' linear modules, except routers, to fp8. Returns a line that says what was done."""
    check_device(device)
    routers = {child for stack in experts_of(model).values() for child in parent_of(model, stack).children()}
    linear = {module for module in layers_of(model).modules() if type(module) is nn.Linear} - routers
    multiple = ALIGNMENT * tensor_parallel_size
    eligible = {module for module in linear if all(size % multiple == 0 for size in module.weight.shape)}
    if not eligible:
        raise InputError(f"train.precision: fp8 needs linear layers whose sizes are multiples of {multiple}")
    if reason := unsupported_reason(device):
        raise InputError(f"train.precision: fp8 cannot run here, because {reason}")
    _convert(model, eligible, device)
    emulated = ", emulated" if device.type == "cpu" else ""
    return f"fp8 matmuls in {len(eligible)} of {len(linear)} linear layers{emulated}"


def unsupported_reason(device: torch.device, compiled: bool = False) -> str | None:
    """Self-test one fp8 layer, and return why it fails, or None."""
    layer = nn.Linear(64, 32, bias=False, device="meta")
    converted = _convert(layer, {layer}, device)
    forward = compiler.compiled(converted.forward) if compiled else converted.forward

    def matmul(x: Tensor, weight: Tensor) -> Tensor:
        vars(converted)["_parameters"]["weight"] = weight
        return forward(x)

    self_test = functools.partial(disagreement, matmul, nn.functional.linear, [(37, 64), (32, 64)])
    return self_test(device, torch.bfloat16, TOLERANCE)


def _convert(model: nn.Module, eligible: set[nn.Linear], device: torch.device) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # A pack's length is the inner size of a weight's gradient.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=device.type == "cpu")
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda module, name: module in eligible)
