"""Running linear layers on the linear slot's back end, and accumulating weight gradients in place."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treadle.kernels.linear import linear
from treadle.models.moe import experts_of
from treadle.models.patching import shallow_copy
from treadle.models.stock import Model, layers_of


def set_linear_backend(model: Model, backend: str) -> None:
    """Record the back end on each linear layer. Adapters and the head then use it; other layers do not yet."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            vars(module)["treadle_backend"] = backend


def linear_backend_of(module: nn.Module) -> str:
    """Return the back end that is recorded on a linear layer."""
    return str(getattr(module, "treadle_backend", "reference"))


def is_plain(module: nn.Module) -> bool:
    """Return whether the module is an `nn.Linear` whose forward pass is still just a matmul and a bias."""
    replaced = vars(module).get("forward")
    return type(module) is nn.Linear and (replaced is None or getattr(replaced, "__func__", None) is _forward)


def linear_backend_is_faster(model: Model, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the back end beats autocast, which casts a weight only once for both passes."""
    return device.type == "cpu" and (dtype == torch.float32 or "native" in map(linear_backend_of, model.modules()))


def use_linear_backend(model: Model, in_place: bool = False) -> None:
    """Run the plain linear layers on their back end.

    With `in_place`, the decoder's matmuls add their weight gradients straight into `.grad`. FSDP does not allow that.
    """
    inside = set(layers_of(model).modules()) if in_place else set()
    for module in filter(is_plain, model.modules()):
        vars(module)["adds_in_place"] = module in inside
        vars(module)["forward"] = MethodType(_forward, module)  # `torch.compile` would tell partials apart
    for stack in experts_of(model).values():
        vars(stack)["adds_in_place"] = in_place


def _forward(module: Any, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return linear(x, module.weight, bias, linear_backend_of(module), in_place=module.adds_in_place)


def add_rows_in_place(embedding: Any) -> None:
    """Make a tied embedding add its sparse gradient into the head's, where autograd would allocate a dense one."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        weight = embedding.weight

        def add(table: Tensor) -> None:
            assert table.grad is not None
            weight.grad = table.grad.to_dense() if weight.grad is None else weight.grad.add_(table.grad)

        table = weight.detach().requires_grad_()
        table.register_post_accumulate_grad_hook(add)
        return shallow_copy(embedding, weight=table, sparse=True).forward(*args, **kwargs)

    if embedding.weight.requires_grad:
        vars(embedding)["forward"] = forward
