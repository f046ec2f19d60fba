"""Stacked experts' forward pass, and their adapters: a pair of low-rank matrices for each expert."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.experts import ExpertGroups, accumulating_matmul, grouped_matmul, run_routed
from treadle.kernels.four_bit.matmul import packed_matmul
from treadle.models.moe import packed_kernels_of
from treadle.models.patching import shallow_copy

# An adapter's name is that of its stacked matrix, with one of these suffixes.
A = "_lora_A"  # [experts, rank, inputs]
B = "_lora_B"  # [experts, outputs, rank]


def matrices_of(stack: Any) -> list[str]:
    """Return the names of a stack's matrices, without their adapters."""
    return [name for name, w in stack.named_parameters(recurse=False) if w.ndim == 3 and not name.endswith((A, B))]


def install(stack: Any, grouped: bool, dtype: torch.dtype) -> None:
    """Give a stack a forward pass that applies its adapters: by grouped matmuls, or else by its stock code."""
    vars(stack)["forward"] = functools.partial(_forward, stack, grouped, dtype)


def adapt(stack: Any, rank: int, scale: float) -> None:
    """Add an adapter, on the meta device, to each of a stack's matrices."""
    stack.lora_scale = scale
    for name in matrices_of(stack):
        experts, outputs, inputs = _as_peft_sees(stack, getattr(stack, name)).shape
        for half, shape in ((A, (experts, rank, inputs)), (B, (experts, outputs, rank))):
            stack.register_parameter(name + half, nn.Parameter(torch.empty(shape, device="meta")))


def _outputs_first(stack: Any, weight: Tensor) -> Tensor:
    """Convert between the stack's own layout and [experts, outputs, inputs], in either direction."""
    return weight.mT if stack.is_transposed else weight


def _as_peft_sees(stack: Any, weight: Tensor) -> Tensor:
    """Convert between the stack's own layout and the one in which an adapter adds `B @ A`, in either direction."""
    return weight if _peft_ignores_transpose(stack) else _outputs_first(stack, weight)


def _peft_ignores_transpose(stack: Any) -> bool:
    return getattr(stack, "peft_ignores_transpose", False)


@contextmanager
def stock_layouts_for_peft(model: nn.Module) -> Iterator[None]:
    """Let PEFT wrap the stacks inside as it would their stock classes, some of which do not declare a transpose."""
    stacks = list(filter(_peft_ignores_transpose, model.modules()))
    for stack in stacks:
        vars(stack)["is_transposed"] = False
    try:
        yield
    finally:
        for stack in stacks:
            del vars(stack)["is_transposed"]


def _adapter(stack: Any, name: str) -> tuple[Tensor, Tensor] | None:
    if not hasattr(stack, name + A) or getattr(stack, "_disable_adapters", False):
        return None
    return getattr(stack, name + A), getattr(stack, name + B)


def lora_delta(stack: Any, a: Tensor, b: Tensor) -> Tensor:
    """Return what an adapter adds to its stacked matrix, before the scale."""
    return _as_peft_sees(stack, b @ a)


def _forward(stack: Any, grouped: bool, dtype: torch.dtype, hidden: Tensor, *routing: Any, **kwargs: Any) -> Tensor:
    """Run a stack. One with packed matrices never takes its stock code, which would need them decoded whole."""
    if packed_kernels_of(stack) or (grouped and not _has_post_norm(stack)):
        return _routed_forward(stack, grouped, dtype, hidden, *routing, *kwargs.values())
    return _stock_forward(stack, dtype, hidden, *routing, **kwargs)


def _has_post_norm(stack: Any) -> bool:
    return getattr(stack, "has_post_expert_norm", False)


def _stock_forward(stack: Any, dtype: torch.dtype, hidden: Tensor, *routing: Any, **kwargs: Any) -> Tensor:
    """Run the stock forward pass on merged weights. They are cast here, as autocast does not cover grouped matmuls."""
    weights = {name: weight.to(dtype) for name, weight in stack.named_parameters(recurse=False)}
    for name in matrices_of(stack):
        if adapter := _adapter(stack, name):
            weights[name] = weights[name] + (stack.lora_scale * lora_delta(stack, *adapter)).to(dtype)
    return shallow_copy(stack, **weights).forward(hidden.to(dtype), *routing, **kwargs)


def _routed_forward(
    stack: Any, grouped: bool, dtype: torch.dtype, hidden: Tensor, picked: Tensor, routing_weights: Tensor
) -> Tensor:
    """Sort the tokens by expert, and run each matrix by one grouped matmul or else expert by expert."""

    def matmul(name: str, rows: Tensor, groups: ExpertGroups) -> Tensor:
        if kernel := packed_kernels_of(stack).get(name):
            return packed_matmul(rows, getattr(stack, name), kernel, groups)
        weight = _outputs_first(stack, getattr(stack, name))
        can_accumulate = weight.is_leaf and weight.requires_grad and weight.dtype == dtype
        in_place = can_accumulate and getattr(stack, "adds_in_place", False)
        return accumulating_matmul(rows, weight, groups) if in_place else grouped_matmul(rows, weight.mT, groups)

    def linear(name: str, rows: Tensor, groups: ExpertGroups) -> Tensor:
        result = matmul(name, rows, groups)
        if adapter := _adapter(stack, name):
            a, b = adapter
            down, up = (b, a) if _peft_ignores_transpose(stack) else (a.mT, b.mT)
            low_rank = grouped_matmul(rows, down, groups) * stack.lora_scale
            result = result + grouped_matmul(low_rank, up, groups)
        if stack.has_bias:
            result = result + groups.for_each_row(getattr(stack, f"{name}_bias").to(dtype))
        return result

    def run(rows: Tensor, groups: ExpertGroups) -> Tensor:
        if stack.has_gate:
            inner = stack._apply_gate(linear("gate_up_proj", rows, groups))
        else:
            inner = stack.act_fn(linear("up_proj", rows, groups))
        outputs = linear("down_proj", inner, groups)
        return stack._apply_post_expert_norm(outputs, groups.experts) if _has_post_norm(stack) else outputs

    with torch.autocast(hidden.device.type, enabled=False):
        return run_routed(hidden.to(dtype), picked, routing_weights, stack.num_experts, run, by_expert=not grouped)


def peft_keys(path: str, stack: Any) -> Iterator[tuple[str, str]]:
    """Yield each adapter's name with its name in PEFT, which wraps the stack once for each of its matrices."""
    for depth, name in enumerate(reversed(matrices_of(stack))):
        for half in (A, B):
            yield f"{path}.{name}{half}", f"{path}{'.base_layer' * depth}.{half[1:]}.weight"


def to_peft(name: str, tensor: Tensor) -> Tensor:
    """Flatten a stacked adapter into the one matrix that PEFT stores."""
    if name.endswith(A):
        return tensor.flatten(0, 1)
    return tensor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, tensor: Tensor, experts: int) -> Tensor:
    """Undo `to_peft`."""
    if name.endswith(A):
        return tensor.unflatten(0, (experts, -1))
    return tensor.unflatten(1, (-1, experts)).permute(2, 0, 1)
