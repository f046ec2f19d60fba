"""Loading an adapter with PEFT onto a base whose weights are held in 4 bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from treadle import hub
from treadle.kernels.four_bit.matmul import layout_of
from treadle.models.lora.init_adapter import SAME_BASE
from treadle.models.moe import experts_of, packed_kernels_of
from treadle.models.replacements import experts
from treadle.models.stock import Model
from treadle.models.weights.adaptation import Adaptation, Nf4Scales
from treadle.models.weights.four_bit.selection import FrozenBase
from treadle.models.weights.source_model import SourceModel
from treadle.recipe.adapter_config import read_adapter_config
from treadle.runtime.errors import InputError


def base_under(source: SourceModel, folder: Path) -> SourceModel:
    """Return the model as the base of the adapter in `folder`: in 4 bits as in its training, or as it is stored."""
    config = read_adapter_config(folder)
    changes_base = str(config.get("init_lora_weights", True)).lower() not in SAME_BASE
    if config["peft_type"] != "LORA" or changes_base:  # PEFT then needs the weights as plain tensors
        return source
    quantize = (folder / hub.QUANTISED).is_file()
    base = FrozenBase(quantize, tuple(config.get("modules_to_save") or ()), bool(config.get("use_dora")))
    return source.adapted(Adaptation(nf4_scales=nf4_scales_of(folder))).prepared((), base, source.frozen)


def nf4_scales_of(folder: Path) -> Nf4Scales:
    """Return the kind of scales that `lora.quantize` had in an adapter's training, or has now if it was not set."""
    if not (folder / hub.QUANTISED).is_file():
        return Adaptation().nf4_scales
    scales = hub.read_object(folder / hub.QUANTISED).get("scales", "fp32")
    if scales not in get_args(Nf4Scales):
        raise InputError(f"{folder / hub.QUANTISED} has scales of {scales}, which is unknown; upgrade treadle")
    return scales


@contextmanager
def adapting_packed_stacks(model: Model) -> Iterator[None]:
    """Let PEFT load adapters for packed stacks of experts, and then move those onto the stacks' own forward pass.

    PEFT would add an adapter to its whole stack. Meanwhile it sees matrices of the stock shape, which take no memory.
    """
    stacks = {path: stack for path, stack in experts_of(model).items() if packed_kernels_of(stack)}
    packed = {}
    for stack in stacks.values():
        for name, kernel in packed_kernels_of(stack).items():
            packed[stack, name] = weight = getattr(stack, name)
            blank = weight.new_zeros((), dtype=torch.float32).expand(*weight.shape[:2], layout_of(kernel).inputs)
            setattr(stack, name, nn.Parameter(blank.mT if stack.is_transposed else blank, requires_grad=False))
    yield
    for (stack, name), weight in packed.items():
        setattr(stack, name, weight)
    for path, stack in stacks.items():
        wrapper = model.get_submodule(path)
        while wrapper is not stack:  # PEFT wraps a stack once for each matrix
            _take_over(wrapper, stack)
            wrapper = wrapper.base_layer
        model.set_submodule(path, stack)


def _take_over(wrapper: Any, stack: Any) -> None:
    """Give the stack the adapter of one of PEFT's wrappers, with its scale folded into B."""
    stack.lora_scale = 1
    a = wrapper.lora_A.default.weight
    b = wrapper.lora_B.default.weight * wrapper.scaling["default"]
    for half, stored in ((experts.A, a), (experts.B, b)):
        values = experts.from_peft(half, stored.detach(), stack.num_experts).contiguous()
        stack.register_parameter(wrapper.parameter_name + half, nn.Parameter(values, requires_grad=False))
