"""Stacked experts' forward pass, and their adapters: a pair of thin matrices for each expert."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.experts import ExpertGroups, accumulating_matmul, grouped_matmul, run_routed
from treadle.models.stock import twin

A, B = "_lora_A", "_lora_B"  # after a stack's name: [experts, rank, inputs] and [experts, outputs, rank]


def matrices_of(stack: Any) -> list[str]:
    return [name for name, w in stack.named_parameters(recurse=False) if w.ndim == 3 and not name.endswith((A, B))]


def install(stack: Any, grouped: bool, dtype: torch.dtype) -> None:
    own = grouped and not getattr(stack, "has_post_expert_norm", False)
    vars(stack)["forward"] = functools.partial(_grouped if own else _stock, stack, dtype)


def adapt(stack: Any, rank: int, scale: float) -> None:
    stack.lora_scale = scale
    for name in matrices_of(stack):
        experts, outputs, inputs = _upright(stack, getattr(stack, name)).shape
        for half, shape in ((A, (experts, rank, inputs)), (B, (experts, outputs, rank))):
            stack.register_parameter(name + half, nn.Parameter(torch.empty(shape, device="meta")))


def _upright(stack: Any, weight: Tensor) -> Tensor:
    """Between the stack's own way and [experts, outputs, inputs]."""
    return weight.mT if stack.is_transposed else weight


def _adapter(stack: Any, name: str) -> tuple[Tensor, Tensor] | None:
    if not hasattr(stack, name + A) or getattr(stack, "_disable_adapters", False):
        return None
    return getattr(stack, name + A), getattr(stack, name + B)


def change(stack: Any, a: Tensor, b: Tensor) -> Tensor:
    """What an adapter adds to its stack, before the scale."""
    return _upright(stack, b @ a)


def _stock(stack: Any, dtype: torch.dtype, hidden: Tensor, *routing: Any, **named: Any) -> Tensor:
    """Autocast does not reach grouped products."""
    weights = {name: weight.to(dtype) for name, weight in stack.named_parameters(recurse=False)}
    for name in matrices_of(stack):
        if adapter := _adapter(stack, name):
            weights[name] = weights[name] + (stack.lora_scale * change(stack, *adapter)).to(dtype)
    return twin(stack, **weights).forward(hidden.to(dtype), *routing, **named)


def _grouped(stack: Any, dtype: torch.dtype, hidden: Tensor, *routing: Any, **named: Any) -> Tensor:
    def linear(name: str, rows: Tensor, groups: ExpertGroups) -> Tensor:
        weight = _upright(stack, getattr(stack, name))
        owned = weight.is_leaf and weight.requires_grad and weight.dtype == dtype
        in_place = owned and getattr(stack, "adds_in_place", False)
        result = accumulating_matmul(rows, weight, groups) if in_place else grouped_matmul(rows, weight.mT, groups)
        if adapter := _adapter(stack, name):
            thin = grouped_matmul(rows, adapter[0].mT, groups) * stack.lora_scale
            result = result + grouped_matmul(thin, adapter[1].mT, groups)
        return result + getattr(stack, f"{name}_bias").to(dtype)[groups.experts] if stack.has_bias else result

    def run(rows: Tensor, groups: ExpertGroups) -> Tensor:
        if stack.has_gate:
            return linear("down_proj", stack._apply_gate(linear("gate_up_proj", rows, groups)), groups)
        return linear("down_proj", stack.act_fn(linear("up_proj", rows, groups)), groups)

    picked, shares = *routing, *named.values()
    with torch.autocast(hidden.device.type, enabled=False):
        return run_routed(hidden.to(dtype), picked, shares, stack.num_experts, run)


def peft_keys(path: str, stack: Any) -> Iterator[tuple[str, str]]:
    """Each adapter's name, and its name in PEFT, which wraps the stack once for each of its matrices."""
    for depth, name in enumerate(reversed(matrices_of(stack))):
        for half in (A, B):
            yield f"{path}.{name}{half}", f"{path}{'.base_layer' * depth}.{half[1:]}.weight"


def to_peft(name: str, tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1) if name.endswith(A) else tensor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, tensor: Tensor, experts: int) -> Tensor:
    return (
        tensor.unflatten(0, (experts, -1)) if name.endswith(A) else tensor.unflatten(1, (-1, experts)).permute(2, 0, 1)
    )
