"""A model's linear layers on the linear slot's entry, and gradients that are summed over packs where they are made."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.linear import linear
from treadle.models.moe import experts_of
from treadle.models.stock import Model, layers_of, twin


def note_entry(model: Model, entry: str) -> None:
    """Adapters and the head follow it at once, and plain layers after `use_entry`."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)["treadle_entry"] = entry


def entry_in(module: nn.Module) -> str:
    return str(getattr(module, "treadle_entry", "reference"))


def is_plain(module: nn.Module) -> bool:
    """A linear layer that has not been given some other forward pass."""
    own = vars(module).get("forward")
    return type(module) is nn.Linear and (own is None or getattr(own, "func", None) is _forward)


def entry_pays(model: Model, device: torch.device, dtype: torch.dtype) -> bool:
    """Otherwise plain layers are best left to autocast, which rounds a weight once for both passes."""
    return device.type == "cpu" and (dtype == torch.float32 or "native" in map(entry_in, model.modules()))


def use_entry(model: Model, in_place: bool = False) -> None:
    """`in_place` is for weights that FSDP does not manage."""
    inside = set(layers_of(model).modules()) if in_place else set()
    for module in filter(is_plain, model.modules()):
        vars(module)["forward"] = functools.partial(_forward, module, module in inside)
    for stack in experts_of(model).values():
        vars(stack)["adds_in_place"] = in_place


def _forward(module: Any, in_place: bool, x: Tensor) -> Tensor:
    low = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    bias = None if module.bias is None else module.bias.to(low)
    return linear(x.to(low), module.weight, bias, entry_in(module), in_place=in_place)


def add_rows_in_place(embedding: Any) -> None:
    """For a tied embedding: its few rows go straight into the head's gradient, where autograd would copy the whole."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        weight = embedding.weight

        def add(table: Tensor) -> None:
            assert table.grad is not None
            weight.grad = table.grad.to_dense() if weight.grad is None else weight.grad.add_(table.grad)

        table = weight.detach().requires_grad_()
        table.register_post_accumulate_grad_hook(add)
        return twin(embedding, weight=table, sparse=True).forward(*args, **kwargs)

    if embedding.weight.requires_grad:
        vars(embedding)["forward"] = forward
