"""Compiling a model block by block. The blocks share their code, so it is compiled once, and for every pack length."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from treadle.kernels import compiler
from treadle.models.families.gated_deltanet import recurrent_of
from treadle.models.moe import experts_of
from treadle.models.network import Network
from treadle.models.patching import wrap_forward
from treadle.models.stock import layers_of, parent_of
from treadle.recipe.conflicts import FUSED_BY_COMPILER
from treadle.recipe.sections.hardware import KernelSettings
from treadle.runtime.errors import InputError, first_line


def kernels_for_compile(wanted: KernelSettings, device: torch.device) -> KernelSettings:
    """Return the kernels to use with `torch.compile`, or refuse a device on which it cannot run.

    The compiler fuses the model's own element-wise code with its neighbours, which it cannot do for a custom kernel.
    """
    if device.type not in ("cpu", "cuda"):
        raise InputError("train.compile needs a CPU or CUDA")
    if device.type == "cpu":
        from torch._inductor.cpp_builder import get_cpp_compiler

        try:
            get_cpp_compiler()
        except RuntimeError as error:
            raise InputError(f"train.compile: on a CPU it needs a C++ compiler ({first_line(error)})") from None
    return wanted.model_copy(update=dict.fromkeys(FUSED_BY_COMPILER, "reference"))


def compile_layers(network: Network) -> None:
    """Compile each layer.

    Attention, recurrent layers and MoE blocks stay eager, since each new layout or routing would recompile them.
    """
    model = network.model
    eagerly = torch.compiler.disable(_call)
    if network.attend:
        network.attend = functools.partial(eagerly, network.attend)
    for module in {*recurrent_of(model), *(parent_of(model, stack) for stack in experts_of(model).values())}:
        wrap_forward(module, eagerly)
    for layer in layers_of(model):
        vars(layer)["forward"] = compiler.compiled(layer.forward)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
